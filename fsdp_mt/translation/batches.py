"""Sorts parts into batches, and searches a batch again if it lacked room or memory."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from fsdp_mt.errors import OptionError
from fsdp_mt.translation.backend import Batch, Found, Hypothesis, Limits, Part
from fsdp_mt.translation.search_options import SearchOptions

logger = logging.getLogger(__name__)

BATCH_TOKENS = 3200  # of the source
_LENGTH_STEP = 32
_FIRST_GROWTH = 3  # from source to translation, in tokens, for the first search


def bound(part: Part) -> int:
    """Its length with EOS, rounded up. The search's first limit, and so its memory, go by it."""
    return math.ceil(_length(part) / _LENGTH_STEP) * _LENGTH_STEP


def _length(part: Part) -> int:
    return max(len(part.pieces), len(part.target)) + 1


def sort_into_batches(
    parts: Iterable[Part], max_tokens: int = BATCH_TOKENS, max_parts: int | None = None
) -> Iterator[Batch]:
    batch: list[Part] = []
    for part in sorted(parts, key=_length):
        if batch and (len(batch) == max_parts or (len(batch) + 1) * bound(part) > max_tokens):
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch


def search_with_room(
    search: Callable[[Batch, list[int]], Found],
    batch: Batch,
    options: SearchOptions,
    limits: Limits,
) -> Found:
    """A part whose translation is cut is searched again with twice the room, while it may have it.

    The first limit is low, because a search goes on until all its beams have ended.

    Args:
        search: takes the most pieces that each part's translation may have.
    """
    most = [longest_translation(part, options, limits) for part in batch]
    room = [_FIRST_GROWTH * bound(part) + needed_room(part, options) for part in batch]
    found: Found = [[] for _ in batch]
    waiting, size = list(range(len(batch))), len(batch)
    while waiting:
        for start in range(0, len(waiting), size):
            own = waiting[start : start + size]
            lengths = [min(room[n] - limits.given, most[n]) for n in own]
            for n, hypotheses in zip(own, search([batch[n] for n in own], lengths), strict=True):
                found[n] = hypotheses
        waiting = [
            n
            for n in waiting
            if room[n] - limits.given < most[n]
            and any(map(_needs_room, found[n] if options.sampling else found[n][:1]))
        ]
        room, size = [2 * each for each in room], max(1, size // 2)  # so the caches stay as large
    return found


def longest_translation(part: Part, options: SearchOptions, limits: Limits) -> int:
    most = min(limits.target, options.max_length or limits.target)
    if options.max_length_ratio is None:
        return most
    by_ratio = math.ceil(min(options.max_length_ratio * len(part.pieces), most))
    return min(most, max(by_ratio, needed_room(part, options)))


def needed_room(part: Part, options: SearchOptions) -> int:
    return max(options.min_length, len(part.target) + sum(map(len, part.terms)))


def _needs_room(hypothesis: Hypothesis) -> bool:
    return hypothesis.is_cut and not _loops(hypothesis.pieces)


def _loops(pieces: Sequence[str]) -> bool:
    """Whether the whole second half repeats earlier pieces. More room would not end such text."""
    half = len(pieces) // 2
    return any(pieces[half:] == pieces[half - period : -period] for period in range(1, half + 1))


class Halving:
    """Runs batches, and in halves once the device's memory hasn't sufficed for one."""

    def __init__(self, is_out_of_memory: Callable[[Exception], bool]) -> None:
        self._is_out_of_memory = is_out_of_memory
        self._most_tokens = math.inf

    def run(self, work: Callable[[Batch], Found], batch: Batch) -> Found:
        tokens = len(batch) * bound(batch[-1])
        if tokens <= self._most_tokens or len(batch) == 1:
            try:
                return work(batch)
            except (RuntimeError, MemoryError) as error:
                if not self._is_out_of_memory(error):
                    raise
            # Only out here is the traceback gone, and with it the tensors of the failed attempt.
            if len(batch) == 1:
                raise OptionError(
                    f"The device has too little memory for line {batch[0].key[0] + 1:,} alone. "
                    "Lower --beam or --max-length, or use --precision bf16 or --shard-weights."
                )
            self._most_tokens = math.ceil(len(batch) / 2) * bound(batch[-1])
            logger.warning("Out of memory. Batches now have %d tokens.", self._most_tokens)
        half = math.ceil(len(batch) / 2)
        return self.run(work, batch[:half]) + self.run(work, batch[half:])
