"""OPUS-MT, as transformers' `MarianMTModel` holds it."""
