"""The choices that `prepare` offers, with their defaults."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path


class Fate(enum.IntEnum):
    """What becomes of a training pair. Of several reasons to drop it, the first one counts."""

    KEPT = 0
    HELD_OUT = 1
    EMPTY = 2
    TOO_LONG = 3
    LENGTH_RATIO = 4
    DUPLICATE = 5
    IN_VALID_OR_TEST = 6

    @property
    def key(self) -> str:
        """Its name in flags and in the report."""
        return self.name.lower()


REASONS = tuple(fate for fate in Fate if fate >= Fate.EMPTY)


@dataclass(frozen=True)
class FilterOptions:
    max_length: int = 1000
    max_ratio: float = 3.0
    keep: Collection[Fate] = ()  # the filters that are off


@dataclass(frozen=True)
class TrainedVocabulary:
    """That of a model, whose ids the data must have."""

    subword_model: bytes
    symbols: list[str]  # by id, with the special ones and the language tokens
    languages: list[str]
    target_subword_model: bytes | None = None  # if it is another


@dataclass(frozen=True)
class SubwordOptions:
    """A trained model's vocabulary or a sentencepiece model to take, or how to train one."""

    model: Path | None = None
    size: int = 8000
    temperature: float = 5.0
    sample_size: int | None = None
    base: TrainedVocabulary | None = None
    new_pieces: int | None = None  # for the languages that `base` lacks

    @property
    def sentences(self) -> int:
        """The most to train on. The trainer's memory grows with them."""
        return self.sample_size or max(250_000, 10 * self.size)
