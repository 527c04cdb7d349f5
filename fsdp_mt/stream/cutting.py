"""Cuts a pool of sentences into full micro-batches, from their lengths alone."""

import math
import sys
from typing import NamedTuple

import numpy as np

from fsdp_mt.batching.shape import Shape
from fsdp_mt.stream.draws import Sentences

_ROW_FILL = 0.935  # the rest of a grid is left for the gaps at the ends of its rows
_GOLDEN = (math.sqrt(5) - 1) / 2


class BatchLimits(NamedTuple):
    max_tokens: int | None
    max_sentences: int | None
    multiple: int  # of the number of sentences in a padded batch
    rows: Shape | None
    longest_source: int  # longer sentences are skipped
    longest_target: int

    @property
    def tokens(self) -> int:
        """The most that either side of a batch may have. In padded batches, padding counts."""
        most = self.max_tokens or sys.maxsize >> 16
        return min(most, int(_ROW_FILL * math.prod(self.rows))) if self.rows else most

    def admits(self, sentences: Sentences) -> np.ndarray:
        return (sentences.source_lengths <= self.longest_source) & (
            sentences.target_lengths <= self.longest_target
        )


class Cut(NamedTuple):
    batches: list[np.ndarray]  # of indices into the pool
    rest: np.ndarray  # those that fill no batch, and are held over


def cut(pool: Sentences, limits: BatchLimits, stretch: float, number: int) -> Cut:
    """`number` counts the pools. `stretch` is how much longer the sentences may yet become."""
    tokens, most = int(limits.tokens / stretch), limits.max_sentences or sys.maxsize >> 16
    if limits.rows:
        return _in_order(pool, tokens, most)
    return _by_length(pool, tokens, most, limits.multiple, number)


def _in_order(pool: Sentences, tokens: int, most: int) -> Cut:
    """Rows are fullest with all lengths in a batch, as the short sentences fill the gaps."""
    sides = (pool.source_lengths, pool.target_lengths)
    source, target = (np.concatenate([[0], lengths.cumsum()]) for lengths in sides)
    batches: list[np.ndarray] = []
    indices, start = np.arange(pool.number), 0
    while True:
        stop = min(
            int(source.searchsorted(source[start] + tokens, "right")) - 1,
            int(target.searchsorted(target[start] + tokens, "right")) - 1,
            start + most,
        )
        stop = max(stop, start + 1)
        if stop >= pool.number:
            return Cut(batches, indices[start:])
        batches.append(indices[start:stop])
        start = stop


def _by_length(pool: Sentences, tokens: int, most: int, multiple: int, number: int) -> Cut:
    """The rest is the longest and the shortest by turns, so the next pool starts with it."""
    # The lengths are int32, which the stand-in for no limit would overflow.
    widths = np.maximum(pool.source_lengths, pool.target_lengths, dtype=np.int64)
    is_rising = number % 2 == 0
    keys = np.minimum(widths, 2**15 - 1).astype(np.int16)  # which numpy sorts in linear time
    order = np.argsort(keys if is_rising else -keys, kind="stable")
    room = np.clip(tokens // np.maximum(widths[order], 1), 1, most)  # in a batch of that width
    # The first start from which a batch may reach each sentence, if that one is its widest.
    reach = np.arange(1, pool.number + 1) - room
    batches, start = [], 0
    while start < pool.number:
        size = int(reach.searchsorted(start, "right")) - start if is_rising else int(room[start])
        if start + size >= pool.number and size < room[-1 if is_rising else start]:
            break
        size -= size % multiple if size > multiple else 0
        if start + size > pool.number:
            break
        batches.append(order[start : start + size])
        start += size
    # Not a shuffle: in this order, any few batches in a row have short and long sentences alike.
    turns = np.argsort((np.arange(len(batches)) * _GOLDEN + number * math.sqrt(2)) % 1)
    return Cut([batches[turn] for turn in turns], order[start:])
