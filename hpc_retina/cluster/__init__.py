"""Where work runs: local processes, Slurm arrays, and Ray inside an allocation."""
