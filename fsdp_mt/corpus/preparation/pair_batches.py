"""Keeps sentence pairs on disk between passes, so that a corpus is unpacked and parsed once."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_CHARACTERS = 1_000_000
_PAIRS = 20_000


@dataclass(frozen=True)
class PairBatch:
    path: Path  # one line for each sentence: source, target, source, target...
    rows: slice  # its place among the pairs of its split

    def read(self, chosen: np.ndarray | None = None) -> tuple[list[str], list[str]]:
        """The sources and the targets: all, or those that are `chosen`, a mask of this batch."""
        lines = self.path.read_bytes().decode().split("\n")
        if chosen is not None:
            lines = list(itertools.compress(lines, chosen.repeat(2).tolist()))
        return lines[::2], lines[1::2]


def write_batches(pairs: Iterable[tuple[str, str]], prefix: Path) -> Iterator[PairBatch]:
    remaining, start = iter(pairs), 0
    while lines := _take(remaining):
        rows = slice(start, start + len(lines) // 2)
        batch = PairBatch(Path(f"{prefix}.{start}"), rows)
        batch.path.write_bytes("\n".join(lines).encode())
        start = rows.stop
        yield batch


def _take(pairs: Iterator[tuple[str, str]]) -> list[str]:
    lines: list[str] = []
    characters = 0
    for pair in itertools.islice(pairs, _PAIRS):
        lines += pair
        characters += len(pair[0]) + len(pair[1])
        if characters >= _CHARACTERS:
            break
    return lines
