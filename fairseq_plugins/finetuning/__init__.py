"""What a run takes from its model or checkpoint besides the weights, and how it adds rows."""
