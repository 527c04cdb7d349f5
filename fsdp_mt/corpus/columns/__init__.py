"""The text of corpora on disk, a language at a time, and once for all directions."""
