"""Trains the same workload with several systems in turn, and compares them."""
