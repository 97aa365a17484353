"""The base classes of settings, and Slurm profiles. Nothing here imports torch."""
