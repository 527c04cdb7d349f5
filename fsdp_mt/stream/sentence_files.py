"""Reads lengths and sentences from the sources' files, of which only a few are open at a time."""

import itertools
import mmap
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.binary import SIZES_AT, DatasetReader
from fsdp_mt.errors import DataError

_OPEN_PREFIXES = 64  # for each reader. A prefix has two files


class Ragged(NamedTuple):
    """Sentence i is `tokens[starts[i] : starts[i] + lengths[i]]`."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class SourceSide(DatasetReader):
    """Its files are opened by name again and again, and others may take their place meanwhile."""

    token_bytes: int  # at the start of the run

    def check_unchanged(self, index_bytes: int, token_bytes: int) -> None:
        if (index_bytes, token_bytes) != (self.offsets_at + 8 * self.sentences, self.token_bytes):
            raise DataError(
                f"{self.tokens} or its index has changed during the run. Resume the run to train "
                "on the new text."
            )


def read_lengths(side: SourceSide, lines: np.ndarray | slice) -> np.ndarray:
    """The mapping ends with the call, so the pages that it has read don't add up in the process."""
    with (
        open(side.index, "rb", buffering=0) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        side.check_unchanged(len(mapped), side.tokens.stat().st_size)
        return np.frombuffer(mapped, "<i4", side.sentences, SIZES_AT)[lines].astype(np.int32)


class SentenceReader:
    """One side of all sources. It reads just the bytes of the sentences that it is asked for."""

    def __init__(self, sides: Sequence[SourceSide]) -> None:
        self._sides = list(sides)
        self._offsets_at = np.array([side.offsets_at for side in sides], np.int64)
        self._token_bytes = np.array([side.dtype.itemsize for side in sides], np.int64)
        self._open: OrderedDict[int, tuple[int, int]] = OrderedDict()  # the latest is last

    def read(self, sources: np.ndarray, lines: np.ndarray, lengths: np.ndarray) -> Ragged:
        order = np.argsort(sources, kind="stable")
        sources, lengths = sources[order], lengths[order].astype(np.int64)
        entries = (self._offsets_at[sources] + 8 * lines[order]).tolist()
        sizes = (lengths * self._token_bytes[sources]).tolist()
        pieces, start = [], 0
        for source, run in itertools.groupby(sources.tolist()):
            stop = start + len(list(run))
            pieces.append(self._read(source, entries[start:stop], sizes[start:stop]))
            start = stop
        back = np.argsort(order)
        # A last token, so that there is one to index even if all sentences are empty.
        tokens = np.concatenate([*pieces, [0]], dtype=np.int64, casting="unsafe")
        return Ragged(tokens, (lengths.cumsum() - lengths)[back], lengths[back])

    def _read(self, source: int, entries: list[int], sizes: list[int]) -> np.ndarray:
        side, (index, tokens) = self._sides[source], self._files(source)
        offsets = b"".join(map(os.pread, itertools.repeat(index), itertools.repeat(8), entries))
        text = b""
        if len(offsets) == 8 * len(entries):
            places = np.frombuffer(offsets, "<i8").tolist()
            text = b"".join(map(os.pread, itertools.repeat(tokens), sizes, places))
        if len(text) != sum(sizes):
            raise DataError(
                f"{side.tokens} or its index is damaged, or has changed during the run. Check "
                "the folder with `fsdp-mt doctor --data`."
            )
        return np.frombuffer(text, side.dtype)

    def _files(self, source: int) -> tuple[int, int]:
        if source in self._open:
            self._open.move_to_end(source)
        else:
            self._close(keep=_OPEN_PREFIXES - 1)
            side = self._sides[source]
            self._open[source] = os.open(side.index, os.O_RDONLY), os.open(side.tokens, os.O_RDONLY)
            side.check_unchanged(*(os.lseek(file, 0, os.SEEK_END) for file in self._open[source]))
        return self._open[source]

    def _close(self, keep: int) -> None:
        while len(self._open) > keep:
            for file in self._open.popitem(last=False)[1]:
                os.close(file)

    def __reduce__(self) -> tuple[type, tuple[list[SourceSide]]]:
        return SentenceReader, (self._sides,)  # a spawned worker opens its own files

    def __del__(self) -> None:
        self._close(keep=0)
