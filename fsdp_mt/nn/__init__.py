"""The operations of the Transformer where torch's own are slow or hold too much."""
