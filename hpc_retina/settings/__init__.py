"""Typed settings and presets, free of torch so that the command line starts at once."""
