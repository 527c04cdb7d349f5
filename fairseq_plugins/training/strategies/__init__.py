"""How the ranks share a model."""
