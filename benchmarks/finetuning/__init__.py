"""Checks of finetuning and shrinking at full size, which download real models."""
