"""Procedural images with known ground truth, for the demo and the tests."""
