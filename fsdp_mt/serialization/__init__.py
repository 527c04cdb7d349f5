"""Saved state: files of nested containers and tensors, whole or with a shard for each rank."""
