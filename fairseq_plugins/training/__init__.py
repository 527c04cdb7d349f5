"""Our trainer, the checks before it starts, and the launch of its ranks."""
