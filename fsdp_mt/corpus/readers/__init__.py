"""Reads sentence pairs from the files that a user names. formats.py lists the file formats."""
