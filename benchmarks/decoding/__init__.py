"""The speed and memory of translation."""
