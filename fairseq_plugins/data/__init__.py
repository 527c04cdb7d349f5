"""Fetches and collates a whole batch at once, with the results of fairseq's datasets."""
