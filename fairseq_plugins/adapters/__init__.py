"""Public names for the private parts of fairseq. Only these and `patches` may use those parts."""
