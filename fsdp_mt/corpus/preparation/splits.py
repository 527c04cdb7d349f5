"""Decides which sentence pairs go into training, validation and test."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.preparation.filters import hash_sentences, judge
from fsdp_mt.corpus.preparation.pair_batches import PairBatch, write_batches
from fsdp_mt.corpus.preparation.prepare_options import REASONS, Fate, FilterOptions
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.readers.sources import Corpus
from fsdp_mt.errors import DataError

logger = logging.getLogger(__name__)

Corpora = Mapping[Pair, Sequence[Corpus]]

_HELD_OUT_SHARE = 50  # one pair in so many
_HELD_OUT_MOST = 1000
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: its multiples spread evenly
_NO_TEXT = hash_sentences([""])[0]


@dataclass(frozen=True, eq=False)
class Split:
    """The sentence pairs of one split and direction. The text is on disk, in the batches."""

    name: str
    directions: Sequence[Pair]  # its own, then the reverse if that has the same corpora
    files: Sequence[Path]
    batches: Sequence[PairBatch]
    hashes: np.ndarray  # (2, pairs read)
    fates: np.ndarray  # (pairs read,)
    takes: Fate = Fate.KEPT  # a held-out split shares its arrays with the training split
    warnings: list[str] = field(default_factory=list)

    @property
    def pair(self) -> Pair:
        return self.directions[0]

    @property
    def chosen(self) -> np.ndarray:
        return self.fates == self.takes

    def count(self, fate: Fate) -> int:
        return int(np.count_nonzero(self.fates == fate))

    def parts(self, chosen: np.ndarray) -> Iterator[tuple[PairBatch, np.ndarray]]:
        """The batches that have any of the chosen pairs, each with its part of the mask."""
        return ((batch, chosen[batch.rows]) for batch in self.batches if chosen[batch.rows].any())

    def drop(self, faulty: np.ndarray, reason: Fate) -> None:
        self.fates[faulty & (self.fates == Fate.KEPT)] = reason


def gather_splits(
    found: Mapping[str, Corpora], filters: FilterOptions, scratch: Path, workers: WorkerPool
) -> list[Split]:
    """Read and filter every corpus. Without validation data, some training pairs are held out."""
    # The small sets come first, so that a fault in one of them shows at once.
    unfiltered = FilterOptions(keep=REASONS)
    given = [
        _read(name, directions, found[name], unfiltered, scratch, workers)
        for name in found
        if name != "train"
        for directions in _distinct(found[name])
    ]
    train = [
        _read("train", directions, found["train"], filters, scratch, workers)
        for directions in _distinct(found.get("train", {}))
    ]
    if Fate.DUPLICATE not in filters.keep:
        for split in train:
            _drop_duplicates(split)
    for name in ("test", "valid"):
        _keep_apart(train, [split for split in given if split.name == name], filters)
    held_out = [] if "valid" in found else [_hold_out(split) for split in train]
    _keep_apart(train, held_out, filters)
    for split in train:
        if not split.count(Fate.KEPT):
            raise _too_few(split, "to train on")
    return train + held_out + given


def _distinct(corpora: Corpora) -> list[list[Pair]]:
    """The directions, grouped with their reverse where both have the same text."""
    groups: dict[Pair, list[Pair]] = {}
    for pair, own in corpora.items():
        reverse = pair.reversed()
        if reverse in groups and [corpus.reversed() for corpus in own] == corpora[reverse]:
            groups[reverse].append(pair)
        else:
            groups[pair] = [pair]
    return list(groups.values())


def _read(
    name: str,
    directions: list[Pair],
    corpora: Corpora,
    filters: FilterOptions,
    scratch: Path,
    workers: WorkerPool,
) -> Split:
    pair = directions[0]
    files = [path for corpus in corpora[pair] for path in corpus.files]
    sentences = itertools.chain.from_iterable(corpora[pair])
    tasks, batches = itertools.tee(write_batches(sentences, scratch / f"{name}.{pair}"))
    fates, hashes = [], []
    with progress.counter(f"reading {name} {pair}") as bar:
        for batch_fates, batch_hashes in workers.map(functools.partial(judge, filters), tasks):
            fates.append(batch_fates)
            hashes.append(batch_hashes)
            bar.update(len(batch_fates))
    if not any((part != _NO_TEXT).all(axis=0).any() for part in hashes):
        raise DataError(f"There are too few sentence pairs in {_listed(files)}: none has text.")
    return Split(name, directions, files, list(batches), np.hstack(hashes), np.hstack(fates))


def _drop_duplicates(split: Split) -> None:
    keys = split.hashes[0] * _GOLDEN + split.hashes[1]
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    split.drop(is_repeat, Fate.DUPLICATE)


def _keep_apart(train: Iterable[Split], others: Sequence[Split], filters: FilterOptions) -> None:
    """Drop the pairs with a sentence that the others have, on any side of any direction.

    If that is all of a direction, the user means to score on the training text, and it is kept.
    """
    if Fate.IN_VALID_OR_TEST in filters.keep or not others:
        return
    # These are sorted, and the last is there so that every search ends on an element.
    reserved = np.unique(np.hstack([split.hashes[:, split.chosen] for split in others]))
    reserved = np.append(reserved[reserved != _NO_TEXT], np.uint64(2**64 - 1))
    for split in train:
        source, target = (reserved[reserved.searchsorted(side)] == side for side in split.hashes)
        is_shared, kept = source | target, split.chosen
        if kept.any() and is_shared[kept].all():
            name, directions = others[0].name, " and ".join(map(str, split.directions))
            split.warnings.append(
                f"Every training pair of {directions} has a sentence that is also in {name}. They "
                f"are kept, so scores on {name} will say nothing about new text."
            )
            logger.warning("WARNING: %s", split.warnings[-1])
        else:
            split.drop(is_shared, Fate.IN_VALID_OR_TEST)


def _hold_out(train: Split) -> Split:
    """Choose by row number, so that a multi-parallel corpus gives each direction the same."""
    rows = np.flatnonzero(train.chosen)
    if len(rows) < 2:
        raise _too_few(train, "to train on and hold some out")
    count = min(_HELD_OUT_MOST, max(1, len(rows) // _HELD_OUT_SHARE))
    ranks = (rows.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    train.fates[rows[np.argpartition(ranks, count)[:count]]] = Fate.HELD_OUT
    return replace(train, name="valid", takes=Fate.HELD_OUT, warnings=[])


def _too_few(train: Split, purpose: str) -> DataError:
    dropped = {reason.key: train.count(reason) for reason in REASONS if train.count(reason)}
    advice = (
        f" Dropped: {', '.join(f'{count:,} {key}' for key, count in dropped.items())}. "
        f"To keep them, give --keep {' '.join(dropped)}."
    )
    return DataError(
        f"With {train.count(Fate.KEPT)} left of {len(train.fates):,} in {_listed(train.files)}, "
        f"there are too few sentence pairs {purpose}.{advice if dropped else ''}"
    )


def _listed(files: Iterable[Path]) -> str:
    return " and ".join(map(str, files))
