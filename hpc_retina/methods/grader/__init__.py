"""Classifiers for quality, DR grade or any other label."""
