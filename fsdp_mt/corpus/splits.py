"""Decides which sentence pairs go into training, validation and test."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.parallel import ParallelText, find_corpora
from fsdp_mt.errors import DataError

_HELD_OUT_SHARE = 50  # one pair in so many
_HELD_OUT_MOST = 1000


@dataclass(frozen=True)
class Split:
    """The sentence pairs of one split and direction. They are read anew on each iteration."""

    name: str
    pair: Pair
    corpora: Sequence[ParallelText]
    drops_empty: bool = False
    held_out_period: int | None = None  # every so many pairs belong to "valid", the rest to "train"
    size: int = 0
    dropped: int = 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pairs: Iterator[tuple[str, str]] = itertools.chain.from_iterable(self.corpora)
        if self.drops_empty:
            pairs = filter(_has_text, pairs)
        for number, pair in enumerate(pairs, 1):
            period = self.held_out_period
            if period is None or (number % period == 0) == (self.name == "valid"):
                yield pair


def gather_splits(pairs: Sequence[Pair], paths: Mapping[str, Sequence[Path]]) -> list[Split]:
    """Find and check every corpus. Without validation data, some training pairs are held out."""
    found = {name: find_corpora(where, pairs) for name, where in paths.items() if where}
    splits = []
    for name, corpora_of in found.items():
        for pair, corpora in corpora_of.items():
            has_text = [_has_text(lines) for corpus in corpora for lines in corpus]
            needed = 2 if name == "train" and "valid" not in found else 1
            if sum(has_text) < needed:
                files = " and ".join(map(str, corpora[0].files))
                raise DataError(f"{files} hold too few sentence pairs: {sum(has_text)}.")
            if name != "train":
                splits.append(Split(name, pair, corpora, size=len(has_text)))
                continue
            train = Split(name, pair, corpora, True, None, sum(has_text), has_text.count(False))
            splits += [train] if "valid" in found else _hold_out(train)
    return splits


def _hold_out(train: Split) -> list[Split]:
    period = train.size // min(_HELD_OUT_MOST, max(1, train.size // _HELD_OUT_SHARE))
    held = train.size // period
    return [
        replace(train, held_out_period=period, size=train.size - held),
        replace(train, name="valid", held_out_period=period, size=held, dropped=0),
    ]


def _has_text(pair: tuple[str, str]) -> bool:
    return bool(pair[0].strip() and pair[1].strip())
