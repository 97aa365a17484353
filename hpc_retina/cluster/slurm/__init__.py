"""Submitting jobs to Slurm and asking about them."""
