"""Translates and scores text of any length, in fixed memory, and goes on after a kill."""
