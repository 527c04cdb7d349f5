"""From lines of text to a model's batches and back. It imports neither torch nor fairseq."""
