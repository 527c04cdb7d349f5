"""Adds corpora and directions to a data folder, from any number of jobs at once."""
