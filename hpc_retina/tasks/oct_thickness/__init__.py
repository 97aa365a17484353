"""Layer thickness in OCT volumes, and its assessment."""
