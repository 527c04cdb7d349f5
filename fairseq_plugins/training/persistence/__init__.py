"""When to save, how to resume, and the position in the data."""
