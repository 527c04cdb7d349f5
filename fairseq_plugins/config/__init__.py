"""Recipes, the checks on a config, and the typed settings that are read from it."""
