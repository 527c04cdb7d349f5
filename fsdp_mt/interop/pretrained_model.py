"""A model from elsewhere, in the terms of our checkpoints."""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fsdp_mt.interop.framing import SPECIALS


@dataclass(frozen=True)
class PretrainedModel:
    options: dict[str, Any]  # of `fsdp_transformer`, flat
    weights: dict[str, Tensor]
    source_symbols: list[str]  # one for each row of the embedding
    target_symbols: list[str]
    subword_model: bytes | None
    settings: dict[str, Any]  # `langs`, and those language settings that aren't the defaults
    directions: list[str]  # empty if its files don't say
    hf_tokenizer: str | None = None
    target_subword_model: bytes | None = None  # if it is another
    hf_symbols: list[list[str]] | None = None  # the source's and the target's, by Marian's ids


class Original(abc.ABC):
    """A model of transformers, against which its import is checked. It takes and gives our ids."""

    marked_languages: Sequence[str] = ()  # for which a source can be encoded, if not for all
    is_general = False  # whether `encode` leaves out the symbols around the text

    @abc.abstractmethod
    def published(self) -> PretrainedModel: ...

    @abc.abstractmethod
    def encode(self, text: str, language: str) -> list[int]: ...

    @abc.abstractmethod
    def logits(self, source: Tensor, target: Tensor) -> Tensor: ...


def name_rows(symbols: Sequence[str | None]) -> list[str]:
    """A name of its own for each row. Those that no text can reach get fairseq's for padding."""
    last = {symbol: row for row, symbol in enumerate(symbols)}
    # fairseq keeps to the first rows of these, even if its dictionary lists them again.
    last |= {symbol: row for row, symbol in enumerate(SPECIALS)}
    padding = (f"madeupword{number:04}" for number in itertools.count())
    free = (name for name in padding if name not in last)
    return [
        symbol if symbol and last[symbol] == row and not {"\r", "\n"} & set(symbol) else next(free)
        for row, symbol in enumerate(symbols)
    ]
