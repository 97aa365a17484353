"""Readers of OCT file formats."""
