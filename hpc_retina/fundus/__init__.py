"""Colour fundus photographs: reading, cropping, labels and phantoms."""
