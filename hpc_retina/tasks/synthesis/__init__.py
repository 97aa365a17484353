"""Synthetic fundus photographs: GANs, VAEs, `generate` and their assessment."""
