"""Moves an input through a job and into an output, a few windows at a time."""

import contextlib
import hashlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fsdp_mt.bulk.outputs import Mark, Output
from fsdp_mt.errors import DataError, FsdpMtError
from fsdp_mt.translation.jobs import Progress

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOGGED_BARS = 60


class Work(Protocol):
    sums: Sequence[float]  # over the items that `lines` has given, which a resumed run takes up

    def skip(self, item: Any) -> None:
        """Pass over an item that an earlier run has done."""

    def add(self, item: Any) -> None: ...

    def lines(self, progress: Progress) -> Iterator[str | None]:
        """The line, if any, of each item that has been added since the last call."""


class Pump:
    """It works on one window for each rank at a time."""

    def __init__(self, work: Work, output: Output, window: int, ranks: int) -> None:
        self._work, self._output, self._window, self._ranks = work, output, window, ranks
        self._digest, self._done = hashlib.sha256(), 0
        self._digests: list[str] = []  # after each item that waits
        self._progress: Progress = int

    def run(self, items: Iterable[Any], total: int | None, shows_bar: bool) -> None:
        """If an item is bad, those before it are done before the error is raised."""
        items = iter(items)
        self._skip_what_is_done(items)
        warnings = logging_redirect_tqdm() if shows_bar else contextlib.nullcontext()
        with _bar(self._done, total, shows_bar) as bar, warnings:
            self._progress = bar.update
            try:
                for item in items:
                    self._work.add(item)
                    self._digests.append(self._note(item))
                    if (self._done + len(self._digests)) % (self._window * self._ranks) == 0:
                        self.flush()
            except FsdpMtError:
                if self._digests:
                    self.flush()
                raise
            self.flush()

    def flush(self) -> None:
        """Do and write the items that wait."""
        digests, self._digests = self._digests, []
        lines: list[str] = []
        try:
            for line, digest in zip(self._work.lines(self._progress), digests, strict=True):
                lines += [] if line is None else [line]
                self._done += 1
                if self._done % self._window == 0:
                    whole, lines = lines, []
                    self._output.write(whole, Mark(self._done, digest, self._work.sums))
        except FsdpMtError:
            self._output.write(lines, None)
            raise
        self._output.write(lines, None)

    def _note(self, item: Any) -> str:
        self._digest.update(ascii(item).encode())
        return self._digest.hexdigest()

    def _skip_what_is_done(self, items: Iterator[Any]) -> None:
        start, digest = self._output.start, ""
        if not start.items:
            return
        for item in itertools.islice(items, start.items):
            self._work.skip(item)
            digest = self._note(item)
        if digest != start.digest:
            raise DataError(
                f"The input's first {start.items:,} lines are not those that the output was begun "
                "with. Add --overwrite to start again, or choose another --output."
            )
        self._done, self._work.sums = start.items, start.sums
        logger.warning("Going on after line %s, where an earlier run stopped.", f"{start.items:,}")


def count_readable(items: Iterable[Any]) -> int:
    """The items before any bad one, which is reported when its turn comes."""
    count = 0
    with contextlib.suppress(DataError):
        for _ in items:
            count += 1
    return count


def _bar(done: int, total: int | None, is_shown: bool) -> tqdm:
    pause = 0.5 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        total=total,
        initial=done,
        unit=" lines",
        smoothing=0,  # a window's lines come from the shortest to the longest
        mininterval=pause,
        maxinterval=10 * pause,
        disable=not is_shown,
    )
