"""Decides which sentence pairs go into training, validation and test."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.columns.corpus_columns import CorpusColumns
from fsdp_mt.corpus.columns.text_batches import Column, Part, Sides, TextBatch, chosen_parts
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.preparation.filters import Measures, hash_sentences, judge, measure
from fsdp_mt.corpus.preparation.prepare_options import REASONS, Fate, FilterOptions
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.readers.sources import Corpus
from fsdp_mt.errors import DataError

logger = logging.getLogger(__name__)

Corpora = Mapping[Pair, Sequence[Corpus]]

_HELD_OUT_SHARE = 50  # one pair in so many
_HELD_OUT_MOST = 1000
_JUDGED_AT_ONCE = 200_000  # sentences, so that the temporary arrays stay small
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: its multiples spread evenly
_NO_TEXT = hash_sentences([""])[0]


@dataclass(frozen=True, eq=False)
class Split:
    """The sentence pairs of one split and direction. The text is on disk, in batches."""

    name: str
    directions: Sequence[Pair]  # its own, then the reverse if that has the same corpora
    files: Sequence[Path]
    sides: Sides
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

    def parts(self, side: int) -> Iterator[Part]:
        """Its sources for 0, and its targets for 1."""
        return chosen_parts(self.sides[side], self.chosen)

    def reversed(self) -> "Split":
        """That of its second direction alone."""
        sides, hashes = self.sides[::-1], self.hashes[::-1]
        return replace(self, directions=self.directions[1:], sides=sides, hashes=hashes)

    def drop(self, faulty: np.ndarray, reason: Fate) -> None:
        self.fates[faulty & (self.fates == Fate.KEPT)] = reason


class Reserved(NamedTuple):
    """What a data folder has already: the hashes of its sentences, and its directions."""

    test: np.ndarray = hash_sentences([])
    valid: np.ndarray = hash_sentences([])
    validated: Collection[Pair] = ()


_NOTHING = Reserved()


def gather_splits(
    found: Mapping[str, Corpora],
    filters: FilterOptions,
    scratch: Path,
    workers: WorkerPool,
    reserved: Reserved = _NOTHING,
) -> list[Split]:
    """Read and filter every corpus. Without validation data, some training pairs are held out."""
    # The small sets come first, so that a fault in one of them shows at once.
    unfiltered = FilterOptions(keep=REASONS)
    given = [
        split
        for name in found
        if name != "train"
        for split in _read(name, found[name], unfiltered, scratch, workers)
    ]
    train = list(_read("train", found.get("train", {}), filters, scratch, workers))
    if Fate.DUPLICATE not in filters.keep:
        for split in train:
            _drop_duplicates(split)
    for name in ("test", "valid"):
        _keep_apart(train, [split for split in given if split.name == name], filters)
    drop_reserved(train, reserved.test)
    # Before the folder's validation sets take them, so that a multi-parallel corpus holds out the
    # rows that it did for the folder's other directions.
    held_out = [] if "valid" in found else list(_held_out(train, reserved.validated))
    _keep_apart(train, held_out, filters)
    drop_reserved(train, reserved.valid)
    for split in train:
        if not split.count(Fate.KEPT):
            raise _too_few(split, "to train on")
    return train + held_out + given


def drop_reserved(splits: Iterable[Split], hashes: np.ndarray) -> bool:
    """Drop the training pairs that have one of these sentences, and say whether there were any."""
    reserved, has_dropped = _searchable(hashes), False
    for split in splits if hashes.size else ():
        if split.name == "train" and (is_shared := _shares(split, reserved) & split.chosen).any():
            split.drop(is_shared, Fate.IN_VALID_OR_TEST)
            has_dropped = True
            if not split.count(Fate.KEPT):
                raise _too_few(split, "to train on")
    return has_dropped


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
    name: str, corpora: Corpora, filters: FilterOptions, scratch: Path, workers: WorkerPool
) -> Iterator[Split]:
    groups = _distinct(corpora)
    columns = CorpusColumns((each for pair, *_ in groups for each in corpora[pair]), scratch / name)
    tasks, batches = itertools.tee(columns.read())
    measures: dict[TextBatch, Measures] = {}
    with progress.counter(f"reading {name}") as bar:
        for measured, batch in zip(workers.map(measure, tasks), batches, strict=True):
            measures[batch] = measured
            bar.update(batch.size)
    for directions in groups:
        own = corpora[directions[0]]
        files = [path for corpus in own for path in corpus.files]
        source, target = ([p for each in own for p in columns.sides[each][n]] for n in (0, 1))
        lengths, hashes = _measures_of((source, target), measures)
        if not (hashes != _NO_TEXT).all(axis=0).any():
            raise DataError(f"There are too few sentence pairs in {_listed(files)}: none has text.")
        chunks = np.array_split(lengths, 1 + lengths.size // _JUDGED_AT_ONCE, axis=1)
        fates = np.concatenate([judge(filters, chunk) for chunk in chunks])
        yield Split(name, directions, files, (source, target), hashes, fates)


def _measures_of(sides: Sequence[Column], measures: Mapping[TextBatch, Measures]) -> Measures:
    shape = (2, sum(part.size for part in sides[0]))
    joined = Measures(np.empty(shape, np.int32), np.empty(shape, "<u8"))
    for side, column in enumerate(sides):
        start = 0
        for part in column:
            for whole, values in zip(joined, measures[part.batch], strict=True):
                whole[side, start : start + part.size] = values[part.places]
            start += part.size
    return joined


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
    reserved = _searchable(np.hstack([split.hashes[:, split.chosen] for split in others]))
    for split in train:
        is_shared, kept = _shares(split, reserved), split.chosen
        if kept.any() and is_shared[kept].all():
            name, directions = others[0].name, " and ".join(map(str, split.directions))
            split.warnings.append(
                f"Every training pair of {directions} has a sentence that is also in {name}. They "
                f"are kept, so scores on {name} will say nothing about new text."
            )
            logger.warning("WARNING: %s", split.warnings[-1])
        else:
            split.drop(is_shared, Fate.IN_VALID_OR_TEST)


def _searchable(hashes: np.ndarray) -> np.ndarray:
    """Sorted, and with a last one so that every search ends on an element."""
    return np.append(np.unique(hashes[hashes != _NO_TEXT]), np.uint64(2**64 - 1))


def _shares(split: Split, reserved: np.ndarray) -> np.ndarray:
    source, target = (reserved[reserved.searchsorted(side)] == side for side in split.hashes)
    return source | target


def _held_out(train: Iterable[Split], validated: Collection[Pair]) -> Iterator[Split]:
    for split in train:
        if lacking := [pair for pair in split.directions if pair not in validated]:
            held = _hold_out(split)
            yield replace(held, directions=lacking) if split.pair in lacking else held.reversed()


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
