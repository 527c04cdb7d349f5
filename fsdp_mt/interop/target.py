"""What an export starts from, what each library's writer must do, and the check of its result."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import ExportError

_TOLERANCE = 1e-3  # in a log-probability. Rounding in fp32 gives about 1e-5
_MOST_PAIRS_NAMED = 12


class Framing(NamedTuple):
    """The tokens that aren't text, in one direction."""

    before: list[int]  # the source
    after: list[int]
    start: list[int]  # of the decoder: its first input, then those that it is made to choose


@dataclass(frozen=True)
class Source:
    """A trained model, free of fairseq's classes."""

    options: Mapping[str, Any]  # all of the stock Transformer's, by their flat names
    weights: Mapping[str, Tensor]
    source_symbols: list[str]
    target_symbols: list[str]
    subwords: Subwords | None
    languages: list[str]
    pairs: list[Pair]  # that it was trained on
    framing: Callable[[Pair], Framing]

    def split(self, text: str) -> list[str]:
        return self.subwords.encode([text])[0] if self.subwords else text.split()

    @property
    def trained_on(self) -> str:
        named = ", ".join(map(str, self.pairs[:_MOST_PAIRS_NAMED]))
        more = len(self.pairs) - _MOST_PAIRS_NAMED
        return f"{named} and {more:,} more directions" if more > 0 else named


class Sample(NamedTuple):
    """A sentence, its translation, and the source model's opinion of that."""

    pair: Pair
    text: str
    source: list[int]
    target: list[int]  # as the decoder's input
    log_probs: Tensor  # (target length, vocabulary)


class Target(abc.ABC):
    """The writer for one library."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def obstacles(self) -> Iterator[str]:
        """Each reason why the library can't express the model, as a sentence."""
        return iter(())

    @abc.abstractmethod
    def write(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def instructions(self) -> str:
        """The folder's README: the lines that translate with this model."""

    @abc.abstractmethod
    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Load the folder as a user would. Yields its log-probabilities less each sample's."""

    def accepts(self, errors: Tensor) -> bool:
        return bool(errors.max() <= _TOLERANCE)


@torch.no_grad()
def check(target: Target, folder: Path, samples: Sequence[Sample]) -> str:
    """Refuse a folder that doesn't compute what the source does. Returns the differences."""
    errors = torch.cat([each.abs().flatten() for each in target.errors(folder, samples)])
    found = (
        f"on {len(samples)} sentences: log-probabilities differ from the source model's by "
        f"{errors.mean():.1e} on average, and by {errors.max():.1e} at most."
    )
    if not target.accepts(errors):
        raise ExportError(f"Nothing was written, as the export failed its check {found}")
    return found
