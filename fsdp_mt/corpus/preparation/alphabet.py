"""Chooses the characters that get a piece however rare they are.

sentencepiece leaves out the rarest characters of its sample, up to 0.05% of the text. In a corpus
of one script, those are digits, punctuation and some capitals, which a model must copy exactly.
"""

import collections
import itertools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.columns.text_batches import Part
from fsdp_mt.corpus.preparation.splits import Split
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool

_RESERVED = " \u2581\u2585"  # sentencepiece's own marks, for a space and for an unknown character
# Rarer letters and symbols stay in bytes, from which a model also learns to read unseen ones.
_FEWEST_USES = 10
# Text from the web has thousands of characters, which would leave no room for longer pieces.
_MOST_OTHERS = 500


class Alphabet(NamedTuple):
    digits: str  # of any script
    others: str


def choose_alphabet(train: Sequence[Split], workers: WorkerPool) -> Alphabet:
    """From all of the training text, as a sample would miss the rarest characters."""
    counts: collections.Counter[str] = collections.Counter()
    for split in train:
        with progress.status(f"counting characters in {split.pair}"):
            for part in workers.map(_count, itertools.chain(split.parts(0), split.parts(1))):
                counts.update(part)
    return _choose(counts)


def _choose(counts: Mapping[str, int]) -> Alphabet:
    usable = [x for x in sorted(counts) if x not in _RESERVED and unicodedata.category(x) != "Cc"]
    others = [
        x for x in usable if not x.isdecimal() and (_is_basic(x) or counts[x] >= _FEWEST_USES)
    ]
    others.sort(key=lambda x: (not _is_basic(x), -counts[x]))
    return Alphabet("".join(filter(str.isdecimal, usable)), "".join(others[:_MOST_OTHERS]))


def _is_basic(character: str) -> bool:
    """ASCII, and any script's punctuation and currency signs."""
    return character.isascii() or unicodedata.category(character).startswith(("P", "Sc"))


def _count(part: Part) -> dict[str, int]:
    text = "".join(part.read())
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
    return {chr(point): int(counts[point]) for point in counts.nonzero()[0]}
