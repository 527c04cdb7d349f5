"""What a library must do to serve as a model. It gets and gives pieces, and never sees text."""

import abc
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError, suggest
from fsdp_mt.translation.search_options import SearchOptions

PRECISIONS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Loading:
    """How to load a model."""

    device: str | None = None  # by default, a GPU if there is one
    precision: str | None = None  # by default fp32, or that of an export for CTranslate2
    shards: bool = False  # whether the ranks share one copy of the weights
    trust: bool = False

    def __post_init__(self) -> None:
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:[0-9]+)?", self.device):
            raise OptionError(f"--device can be cpu, cuda or cuda:N, but not {self.device!r}.")
        if self.precision not in (None, *PRECISIONS):
            raise OptionError(f"--precision is {self.precision!r}. Use {', '.join(PRECISIONS)}.")

    def place(self, gpus: int, ranks: int) -> tuple[str, int | None]:
        """The kind of device, and its index if one is named, for so many of one machine."""
        kind, _, index = (self.device or ("cuda" if gpus else "cpu")).partition(":")
        if index and ranks > 1:
            raise OptionError(f"--device {self.device} is one GPU, for {ranks} ranks. Use cuda.")
        if kind == "cuda" and (needed := int(index) + 1 if index else ranks) > gpus:
            raise OptionError(
                f"This machine has {gpus} GPUs, and --device and --ranks ask for {needed}. Lower "
                "them, or use --device cpu."
            )
        return kind, int(index) if index else None


class Direction(NamedTuple):
    pair: Pair
    tag: str | None = None  # the corpus whose tag each source gets


class Limits(NamedTuple):
    """The pieces of text that a model has room for."""

    source: int
    target: int
    given: int  # the language tokens that the decoder must choose before the text

    @classmethod
    def of(cls, source: int, target: int, direction: Direction, given: int) -> "Limits":
        """From the positions. A source has a language token and EOS, and a target has EOS."""
        return cls(source - 2 - (direction.tag is not None), target - 1 - given, given)


class Part(NamedTuple):
    """What is translated as one sentence: a line, or a stretch of one."""

    key: tuple[int, int]  # the line's number from 0, and the part's within it
    pieces: Sequence[str]
    target: Sequence[str] = ()  # the start of its translation, or the whole that is to be scored
    terms: Sequence[Sequence[str]] = ()


class Hypothesis(NamedTuple):
    pieces: Sequence[str]
    log_prob: float  # summed over its tokens, with a language token and EOS
    tokens: int
    is_cut: bool = False  # a length limit ended it, and not the model


Batch = Sequence[Part]
Found = list[list[Hypothesis]]  # for each part of a batch, with the best first


class Backend(abc.ABC):
    languages: list[str]
    pairs: list[Pair]  # that it was trained on
    tags: list[str]
    subwords: Subwords | None
    files: list[Path]  # that it was loaded from
    ranks = 1  # the batches that it works on at a time

    def check(self, direction: Direction) -> None:
        check_languages(direction.pair, self.languages)
        if direction.tag is not None:
            check_tag(direction.tag, self.tags)

    @abc.abstractmethod
    def check_search(self, options: SearchOptions, has_terms: bool) -> None:
        """Refuse what it lacks."""

    @abc.abstractmethod
    def can_write(self, piece: str) -> bool: ...

    @abc.abstractmethod
    def limits(self, direction: Direction) -> Limits: ...

    @abc.abstractmethod
    def search(
        self, batches: Sequence[Batch], direction: Direction, options: SearchOptions, scored: bool
    ) -> Iterator[Found]:
        """Unless `scored`, the log-probabilities may be left out, as NaN."""

    @abc.abstractmethod
    def score(self, batches: Sequence[Batch], direction: Direction) -> Iterator[Found]:
        """Each part's target as its one hypothesis."""


def check_languages(wanted: Sequence[str | None], known: Sequence[str]) -> None:
    for language in wanted:
        if language not in known:
            problem = f"has no language {language!r}" if language else "needs -s and -t"
            raise OptionError(f"The model {problem}. It knows {', '.join(known)}.")


def check_tag(name: str, known: Sequence[str]) -> None:
    if name not in known:
        offer = f"It has {', '.join(known)}.{suggest(name, known)}"
        none = "It was trained without --tagged-corpora."
        raise OptionError(f"The model has no tag {name!r}. {offer if known else none}")
