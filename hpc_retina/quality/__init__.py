"""Measures of images, as functions of arrays."""
