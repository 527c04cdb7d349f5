"""A loader whose start, memory and state don't grow with the number of pairs."""
