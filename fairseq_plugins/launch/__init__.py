"""Starts a run: its ranks, SLURM, signals and sweeps."""
