"""A checksum that tells whether a dataset's indices still stand for the same sentences."""

import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from fairseq.data import IndexedDataset, IndexedRawTextDataset, MMapIndexedDataset

_SAMPLED_SENTENCES = 256  # of each file
_CHECKSUMS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def fingerprint(dataset: Any) -> int:
    """Covers the files in their order, and the number of samples that are drawn from each corpus.

    It reads the files and not the samples, since a dataset may add random noise to those.
    """
    return zlib.crc32(np.fromiter(_numbers(dataset), np.int64).data)


def _numbers(dataset: Any) -> Iterator[int]:
    if isinstance(dataset, (MMapIndexedDataset, IndexedDataset, IndexedRawTextDataset)):
        if dataset not in _CHECKSUMS:
            _CHECKSUMS[dataset] = _checksum(dataset)
        yield _CHECKSUMS[dataset]
        return
    own = getattr(dataset, "__dict__", {})
    if own.get("cumulated_sizes") is not None:
        yield from own["cumulated_sizes"]
    parts = own.get("datasets", ())
    wrapped = (own[name] for name in ("dataset", "src", "tgt") if name in own)
    for part in (*(parts.values() if isinstance(parts, Mapping) else parts), *wrapped):
        yield from _numbers(part)


def _checksum(file: Any) -> int:
    """Of the lengths of all sentences, and the tokens of some."""
    checksum = zlib.crc32(np.ascontiguousarray(file.sizes, np.int32).data)
    if not getattr(file, "supports_prefetch", False):  # such a file has only its present batches
        for line in np.linspace(0, len(file) - 1, min(len(file), _SAMPLED_SENTENCES), dtype=int):
            checksum = zlib.crc32(file[line].numpy().tobytes(), checksum)
    return checksum
