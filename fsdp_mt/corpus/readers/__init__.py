"""Readers of the formats that hold several languages in one file."""
