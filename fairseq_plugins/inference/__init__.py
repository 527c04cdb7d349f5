"""Translates with a trained model."""
