"""Judges sentence pairs one by one, and hashes them for the filters that compare pairs."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.columns.text_batches import TextBatch
from fsdp_mt.corpus.preparation.prepare_options import Fate, FilterOptions

_SHORTEST = 10  # "OK" and "Einverstanden" are a fair pair

# About how many Latin letters it takes to say as much as one character, by its code point.
_WEIGHTS = np.ones(0x110000, np.uint8)
_WEIGHTS[0x1200:0x13A0] = 2  # Ethiopic
_WEIGHTS[0x3040:0x3100] = 2  # kana
_WEIGHTS[0xAC00:0xD7A4] = 2  # Hangul
_WEIGHTS[0x3400:0xA000] = _WEIGHTS[0xF900:0xFB00] = _WEIGHTS[0x20000:0x40000] = 3  # Han


class Measures(NamedTuple):
    """What the filters need to know of each sentence."""

    lengths: np.ndarray
    hashes: np.ndarray


def measure(batch: TextBatch) -> Measures:
    lines = list(map(_normalized, batch.read()))
    return Measures(_lengths(lines).astype(np.int32), _hashes(lines))


def judge(filters: FilterOptions, lengths: np.ndarray) -> np.ndarray:
    """Each pair's fate (pairs,), from the lengths of its sentences (2, pairs)."""
    shorter, longer = lengths.min(axis=0), lengths.max(axis=0)
    faults = {
        Fate.EMPTY: shorter == 0,
        Fate.TOO_LONG: longer > filters.max_length,
        Fate.LENGTH_RATIO: (shorter > 0) & (longer > filters.max_ratio * shorter.clip(_SHORTEST)),
    }
    fates = np.full(len(shorter), Fate.KEPT, np.uint8)
    for fate, has_fault in faults.items():
        if fate not in filters.keep:
            fates[has_fault & (fates == Fate.KEPT)] = fate
    return fates


def hash_sentences(lines: Iterable[str]) -> np.ndarray:
    return _hashes(map(_normalized, lines))


def _hashes(lines: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(line.encode(), digest_size=8).digest() for line in lines)
    return np.frombuffer(b"".join(digests), "<u8")


def _normalized(line: str) -> str:
    """The same for sentences that differ only in spacing, or in how accents are encoded."""
    return unicodedata.normalize("NFC", " ".join(line.split()))


def _lengths(lines: Sequence[str]) -> np.ndarray:
    """In characters, of which those that stand for a syllable or a word count for more."""
    points = np.frombuffer("".join(lines).encode("utf-32-le"), "<u4")
    totals = np.concatenate([[0], _WEIGHTS[points].cumsum(dtype=np.int64)])
    return np.diff(totals[np.cumsum([0, *map(len, lines)])])
