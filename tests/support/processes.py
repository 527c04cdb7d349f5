"""Finds the processes that a launcher has started."""

from pathlib import Path


def children(pid):
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(child) for text in lists for child in text.split()]
