"""Predicts a run's memory, and finds the fastest settings that fit. It is arithmetic alone."""
