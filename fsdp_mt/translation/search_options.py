"""How to search, as the commands' flags and `Translator`'s arguments say it."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fsdp_mt.errors import OptionError

DEFAULT_BEAM = 5

_LEAST = {
    **{"beam": 1, "nbest": 1, "min_length": 0, "max_length": 1},
    **{"no_repeat_ngram": 0, "top_k": 0, "seed": 0},
}
_OF_SAMPLING = ("temperature", "top_k", "top_p", "seed")
_OF_BEAMS = ("beam", "length_penalty")


@dataclass(frozen=True)
class SearchOptions:
    """docs/translating.md describes each. Lengths count the text's tokens."""

    beam: int | None = None
    nbest: int = 1
    length_penalty: float = 1.0
    min_length: int = 0
    max_length: int | None = None
    max_length_ratio: float | None = None
    no_repeat_ngram: int = 0
    sampling: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    split_sentences: bool = False

    def __post_init__(self) -> None:
        if problems := list(self._bad_values()) or list(self._conflicts()):
            raise OptionError("\n".join(problems))

    @property
    def width(self) -> int:
        """The hypotheses that the search keeps for each sentence."""
        return self.nbest if self.sampling else self.beam or max(DEFAULT_BEAM, self.nbest)

    def given(self, *names: str) -> list[str]:
        """The flags of those of these options that differ from their defaults."""
        usual = {field.name: field.default for field in dataclasses.fields(self)}
        return [_flag(name) for name in names if getattr(self, name) != usual[name]]

    def _bad_values(self) -> Iterator[str]:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and (value < least or value % 1):
                yield f"{_flag(name)} must be a whole number of at least {least}, not {value}."
        for name in ("temperature", "max_length_ratio"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                yield f"{_flag(name)} must be above 0, not {value}."
        if not 0 < self.top_p <= 1:
            yield f"--top-p must be above 0 and at most 1, not {self.top_p}."
        if not abs(self.length_penalty) <= 20:
            yield f"--length-penalty must be between -20 and 20, not {self.length_penalty}."

    def _conflicts(self) -> Iterator[str]:
        if not self.sampling:
            yield from (f"{flag} needs --sampling." for flag in self.given(*_OF_SAMPLING))
        elif self.beam != 1 or self.length_penalty != 1:
            for flag in self.given(*_OF_BEAMS):
                yield f"{flag} has no effect with --sampling. --nbest sets the number of samples."
        if self.nbest > self.width:
            yield f"--nbest {self.nbest} needs a beam at least as large, and --beam is {self.beam}."
        if self.max_length is not None and self.min_length > self.max_length:
            yield f"--min-length {self.min_length} is above --max-length {self.max_length}."


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
