"""Reads one side of a batch from the memory-mapped files into a padded matrix."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fairseq_plugins.adapters.dataset_adapter import mapped_arrays
from fairseq_plugins.data.unwrapping import NO_TOKEN, Shard
from fsdp_mt.stream.sentence_files import Ragged


class Padded(NamedTuple):
    tokens: np.ndarray  # (sentences, width)
    starts: np.ndarray  # the column of each sentence's first token
    ends: np.ndarray  # the column after its last

    def mask(self) -> np.ndarray:
        columns = np.arange(self.tokens.shape[1])
        return (columns >= self.starts[:, None]) & (columns < self.ends[:, None])


class _MappedFile:
    """Views of a dataset's two files."""

    __slots__ = ("dataset", "pointers", "sizes", "tokens")

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset  # which closes the files when it is deleted
        self.sizes = dataset.sizes
        self.pointers, self.tokens = mapped_arrays(dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a view would copy the corpus, whereas the dataset maps its files again.
        return _MappedFile, (self.dataset,)


class SideReader:
    """The sources or the targets of all corpora. Its tables have a row for each shard."""

    def __init__(self, corpora: Sequence[Sequence[Shard]], pad: int, left_pad: bool) -> None:
        shards = [shard for corpus in corpora for shard in corpus]
        self._padding = pad, left_pad
        self._files = [_MappedFile(shard.file) for shard in shards]
        self._file_sizes = np.array([len(file.sizes) for file in self._files])
        self._token_bytes = np.array([file.tokens.itemsize for file in self._files])
        self._shard_starts = np.cumsum([0, *(shard.samples for shard in shards)])
        self._corpus_starts = self._shard_starts[np.cumsum([0, *map(len, corpora)])]
        self._strips = np.array([shard.strip for shard in shards])
        self._limits = np.array([shard.limit for shard in shards])
        self._prefixes = affix_table([shard.prefix for shard in shards])
        self._suffixes = affix_table([shard.suffix for shard in shards])

    def gather(self, corpora: np.ndarray, indices: np.ndarray) -> Padded:
        """Row i is sentence `indices[i]` of corpus `corpora[i]`."""
        positions = self._corpus_starts[corpora] + indices
        shards = np.searchsorted(self._shard_starts, positions, side="right") - 1
        lines = (positions - self._shard_starts[shards]) % self._file_sizes[shards]
        text = self._read(shards, lines)
        if ((strips := self._strips[shards]) != NO_TOKEN).any():
            text = _stripped(text, strips)
        text = text._replace(lengths=np.minimum(text.lengths, self._limits[shards]))
        return padded(text, self._prefixes[shards], self._suffixes[shards], *self._padding)

    def _read(self, shards: np.ndarray, lines: np.ndarray) -> Ragged:
        """Three look-ups for each file that the batch has. All else is done once for the batch."""
        order = np.argsort(shards, kind="stable")
        shards, lines = shards[order], lines[order]
        groups = runs(shards)
        files = [self._files[shard] for shard in np.unique(shards).tolist()]
        wanted = [(file, lines[rows]) for file, rows in zip(files, groups, strict=True)]
        # Not `take`, which would copy these unaligned arrays whole.
        lengths = np.concatenate([file.sizes[own] for file, own in wanted], dtype=np.int64)
        pointers = np.concatenate([file.pointers[own] for file, own in wanted])
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        firsts = pointers // self._token_bytes[shards]
        places = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], lengths)
        edges = bounds.tolist()
        pieces = [
            file.tokens[places[edges[rows.start] : edges[rows.stop]]]
            for file, rows in zip(files, groups, strict=True)
        ]
        # A last token, so that even an empty sentence starts at a valid place.
        tokens = np.concatenate([*pieces, [NO_TOKEN]], dtype=np.int64, casting="unsafe")
        back = np.argsort(order)
        return Ragged(tokens, bounds[back], lengths[back])


def padded(
    text: Ragged, prefixes: np.ndarray, suffixes: np.ndarray, pad: int, left_pad: bool
) -> Padded:
    """The affixes have a row of `affix_table` for each sentence."""
    before, after = ((affixes != NO_TOKEN).sum(axis=1) for affixes in (prefixes, suffixes))
    sizes = before + text.lengths + after
    width = sizes.max()
    starts = width - sizes if left_pad else np.zeros_like(sizes)
    within = np.arange(width) - (starts + before)[:, None]  # (sentences, width)
    tokens = text.tokens.take(text.starts[:, None] + within, mode="clip")
    tokens[(within < 0) | (within >= text.lengths[:, None])] = pad
    _write(tokens, prefixes, starts)
    _write(tokens, suffixes, starts + before + text.lengths)
    return Padded(tokens, starts, starts + sizes)


def runs(values: np.ndarray) -> list[slice]:
    """The stretches of equal values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return [slice(*ends) for ends in itertools.pairwise([0, *changes.tolist(), len(values)])]


def affix_table(affixes: Sequence[tuple[int, ...]]) -> np.ndarray:
    table = np.full((len(affixes), max(map(len, affixes))), NO_TOKEN)
    for row, affix in zip(table, affixes, strict=True):
        row[: len(affix)] = affix
    return table


def _write(tokens: np.ndarray, affixes: np.ndarray, starts: np.ndarray) -> None:
    rows, columns = np.nonzero(affixes != NO_TOKEN)
    tokens[rows, starts[rows] + columns] = affixes[rows, columns]


def _stripped(text: Ragged, strips: np.ndarray) -> Ragged:
    """Each sentence less its strip token, however often that stands at either end."""
    starts, ends = text.starts.copy(), text.starts + text.lengths
    while (found := (starts < ends) & (text.tokens[ends - 1] == strips)).any():
        ends -= found
    while (found := (starts < ends) & (text.tokens[starts] == strips)).any():
        starts += found
    return Ragged(text.tokens, starts, ends - starts)
