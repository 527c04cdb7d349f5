"""The update step. Its subfolders build on it, and it knows none of them."""
