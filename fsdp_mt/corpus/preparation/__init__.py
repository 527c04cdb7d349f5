"""What `fsdp-mt prepare` does: filter, split, learn subwords and binarize."""
