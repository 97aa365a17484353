"""The one training loop, its sampling and its checkpoints."""
