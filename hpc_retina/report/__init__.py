"""Figures and pages, drawn from what a folder holds."""
