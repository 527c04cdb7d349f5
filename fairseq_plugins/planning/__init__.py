"""Predicts a run's memory from its config."""
