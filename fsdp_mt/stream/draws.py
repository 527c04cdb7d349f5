"""The endless sequence in which the sources take turns.

Each source ticks with a period that is the inverse of its share, and gives its next sentence at
each tick. So no source is ever a sentence off its share, and the sequence is the same however many
sentences are worked out at a time.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsdp_mt.stream.order import lines_at, scrambled
from fsdp_mt.stream.sentence_files import read_lengths
from fsdp_mt.stream.stream_sources import Source

_TICK = 2**20  # the time for one sentence of the mix
_NEVER = 2**61
_INDEX_BITS = 22
# Looking ahead opens each source's files, so it grows with their number to spread that cost.
_FIRST_AHEAD, _AHEAD_OF_EACH, _MOST_AHEAD = 2**13, 2**9, 2**20


class Sentences(NamedTuple):
    sources: np.ndarray
    positions: np.ndarray  # in their source's order, counted on from pass to pass
    lines: np.ndarray
    source_lengths: np.ndarray
    target_lengths: np.ndarray

    @property
    def number(self) -> int:
        return len(self.sources)

    def at(self, index: np.ndarray | slice) -> "Sentences":
        return Sentences(*(column[index] for column in self))

    def followed_by(self, others: "Sentences") -> "Sentences":
        return Sentences(*map(np.concatenate, zip(self, others, strict=True)))


class Cursors(NamedTuple):
    """Where the sequence stands. No array here is ever changed."""

    taken: np.ndarray  # (sources): the sentences that each has given
    due: np.ndarray  # (sources): the time of its next tick
    # (2, n): sources, in order, and positions that were put back. A source gives those first.
    owed: np.ndarray

    @classmethod
    def at_start(cls, sources: int) -> "Cursors":
        return cls(np.zeros(sources, np.int64), np.zeros(sources, np.int64), np.zeros((2, 0), int))

    def with_returned(self, sources: np.ndarray, positions: np.ndarray) -> "Cursors":
        owed = np.concatenate([self.owed, [sources, positions]], axis=1)
        taken = self.taken - np.bincount(sources, minlength=len(self.taken))
        return Cursors(taken, self.due, owed[:, np.lexsort(owed[::-1])])

    def _after(self, counts: np.ndarray, periods: np.ndarray) -> "Cursors":
        is_left = self._turns() >= counts[self.owed[0]]
        return Cursors(self.taken + counts, self.due + counts * periods, self.owed[:, is_left])

    def _turns(self) -> np.ndarray:
        """For each owed position, how many its source gives before it."""
        return np.arange(self.owed.shape[1]) - self.owed[0].searchsorted(self.owed[0])


class Catalog:
    """Finds the line and the lengths that a source has at a position.

    Args:
        added: (2, sources), the tokens that each side gets beside its text, such as a language's.
    """

    def __init__(self, sources: Sequence[Source], added: np.ndarray, seed: int) -> None:
        self.sources, self._added = sources, added
        self.sizes = np.array([source.size for source in sources], np.int64)
        names = (f"{seed} {source.name}".encode() for source in sources)
        self.keys = scrambled(np.array([zlib.crc32(name) for name in names], np.int64))

    def look_up(self, sources: np.ndarray, positions: np.ndarray) -> Sentences:
        """It opens a source's files once for each run of that source in `sources`."""
        lines = lines_at(positions, self.sizes[sources], self.keys[sources])
        lengths = self._added.astype(np.int32).take(sources, axis=1)
        starts = np.flatnonzero(np.diff(sources, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(lines)], strict=False):
            for row, side in zip(lengths, self.sources[sources[start]].sides, strict=True):
                row[start:stop] += read_lengths(side, lines[start:stop])
        return Sentences(sources, positions, lines, *lengths)


def periods_of(shares: np.ndarray) -> np.ndarray:
    """0 for a source that is not read."""
    periods = np.rint(_TICK / np.maximum(shares, _TICK / _NEVER)).astype(np.int64)
    return periods * (shares > 0)


def restarted(cursors: Cursors, periods: np.ndarray, keys: np.ndarray) -> Cursors:
    """For a new mix. The first ticks are scattered, or else equal sources would come in bursts."""
    phases = scrambled(keys + scrambled(cursors.taken)) / 2**32
    return cursors._replace(due=(phases * periods).astype(np.int64))


class Draws:
    def __init__(self, catalog: Catalog, periods: np.ndarray, cursors: Cursors) -> None:
        self.cursors = cursors  # after the sentences that have been taken
        self._catalog, self._periods = catalog, periods
        self._is_read = periods > 0
        self._ahead = catalog.look_up(*np.zeros((2, 0), np.int64))
        self._frontier = cursors  # after those that are ahead too
        self._stride = _FIRST_AHEAD
        self._longest_stride = min(max(2**16, _AHEAD_OF_EACH * len(periods)), _MOST_AHEAD)

    def take(self, number: int) -> Sentences:
        while self._ahead.number < number:
            self._ahead = self._ahead.followed_by(self._look_ahead())
        taken, self._ahead = self._ahead.at(slice(number)), self._ahead.at(slice(number, None))
        counts = np.bincount(taken.sources, minlength=len(self._periods))
        self.cursors = self.cursors._after(counts, self._periods)
        return taken

    def _look_ahead(self) -> Sentences:
        cursors, periods = self._frontier, self._periods
        waits = cursors.due - cursors.due[self._is_read].min()
        ticks = -((waits - self._stride * _TICK) // np.maximum(periods, 1))
        counts = np.maximum(ticks, 0) * self._is_read
        self._frontier = cursors._after(counts, periods)
        self._stride = min(4 * self._stride, self._longest_stride)

        firsts = counts.cumsum() - counts
        sources = np.repeat(np.arange(len(counts)), counts)
        indices = np.arange(len(sources))
        turns = indices - firsts[sources]
        positions = cursors.taken[sources] + turns
        (owing, owed), own_turns = cursors.owed, cursors._turns()
        is_paid = own_turns < counts[owing]
        positions[(firsts[owing] + own_turns)[is_paid]] = owed[is_paid]

        # With the index in its low bits, each key is unique, so any sort gives the same order.
        times = waits[sources] + turns * periods[sources]
        order = np.sort(times << _INDEX_BITS | indices) & (1 << _INDEX_BITS) - 1
        return self._catalog.look_up(sources, positions).at(order)
