"""What the benchmarks share: their data, their models, and the processes that train them."""
