"""Single files of a model of transformers, from its folder or from the hub."""

from pathlib import Path

from transformers.utils import cached_file


def find_file(source: str, name: str) -> Path | None:
    """None also if the hub can't be reached, which the loading of the model reports."""
    try:
        path = cached_file(source, name)
    except OSError:
        return None
    return Path(path) if path else None
