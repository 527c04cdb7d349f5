"""Replays the forward and backward pass of a sharded model as one CUDA graph."""
