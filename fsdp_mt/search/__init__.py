"""Beam search and sampling, over any decoder that can take one step at a time."""
