"""Models that find the layer boundaries in OCT B-scans."""
