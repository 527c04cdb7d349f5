"""Reads and writes the models and tokenizers of transformers."""
