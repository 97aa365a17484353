"""`vessel-gan`: grow a vessel tree, then paint the photograph that it belongs to."""
