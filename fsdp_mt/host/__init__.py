"""A rank's share of its machine: cores for the optimizer, and the memory of its data workers."""
