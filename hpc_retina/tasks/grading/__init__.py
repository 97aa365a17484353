"""Image classifiers and `grade`."""
