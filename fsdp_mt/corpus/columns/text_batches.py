"""Keeps sentences on disk between passes, so that a corpus is unpacked and parsed once."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_CHARACTERS = 500_000
_MOST_CHARACTERS = 16_000_000  # in the batches that are filled side by side
_LINES = 20_000


class TextBatch(NamedTuple):
    path: Path  # one line for each sentence
    size: int

    def read(self) -> list[str]:
        return self.path.read_bytes().decode().split("\n")


class Part(NamedTuple):
    """Some sentences of a batch."""

    batch: TextBatch
    picks: np.ndarray | None = None  # their places, in ascending order. None stands for all

    @property
    def size(self) -> int:
        return self.batch.size if self.picks is None else len(self.picks)

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.size) if self.picks is None else self.picks

    def read(self) -> list[str]:
        lines = self.batch.read()
        return lines if self.picks is None else [lines[place] for place in self.picks.tolist()]


Column = list[Part]  # one side of a corpus. The two sides needn't be cut at the same pairs
Sides = tuple[Column, Column]


class BatchFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir()
        self._paths = (path / str(number) for number in itertools.count())

    def write(self, lines: Sequence[str]) -> TextBatch:
        batch = TextBatch(next(self._paths), len(lines))
        batch.path.write_bytes("\n".join(lines).encode())
        return batch


def is_full(rows: int, characters: int, columns: int = 1) -> bool:
    """Whether it is time to write the batches of so many columns."""
    return rows >= _LINES or characters >= min(_CHARACTERS * columns, _MOST_CHARACTERS)


def chosen_parts(column: Column, chosen: np.ndarray) -> Iterator[Part]:
    """Those with the sentences that a mask of the whole column chooses."""
    start = 0
    for part in column:
        mask = chosen[start : start + part.size]
        start += part.size
        if mask.all():
            yield part
        elif mask.any():
            yield Part(part.batch, part.places[mask])


def united(parts: Iterator[Part]) -> Iterator[Part]:
    """One part for each batch, with every sentence that any of its parts has."""
    masks: dict[TextBatch, np.ndarray] = {}
    for part in parts:
        masks.setdefault(part.batch, np.zeros(part.batch.size, bool))[part.places] = True
    for batch, mask in masks.items():
        yield Part(batch, None if mask.all() else np.flatnonzero(mask))
