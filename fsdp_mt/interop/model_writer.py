"""What each library's writer must do, and the check of its result."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.trained_model import TrainedModel

BEAM = 5
_TOLERANCE = 1e-3  # in a log-probability. Rounding in fp32 gives about 1e-5


class Sample(NamedTuple):
    """A sentence, its translation, and the trained model's log-probabilities for that."""

    pair: Pair
    text: str
    source: list[int]
    target: list[int]  # as the decoder's input
    log_probs: Tensor  # (target length, vocabulary)
    tag: str | None = None  # the corpus whose tag the source has before the text


class ModelWriter(abc.ABC):
    """Writes a trained model, its `source`, in the format of one library."""

    caveat = ""  # what can make the library compute a sound folder badly

    def __init__(self, model: TrainedModel) -> None:
        self.source = model

    def obstacles(self) -> Iterator[str]:
        """Each reason why the library can't express the model, as a sentence."""
        return iter(())

    def warnings(self) -> Iterator[str]:
        """Each way in which the folder is not used as the library's own models are."""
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
def check(writer: ModelWriter, folder: Path, samples: Sequence[Sample]) -> str:
    """Refuse a folder that doesn't compute what the model does. Returns the differences."""
    errors = torch.cat([each.abs().flatten() for each in writer.errors(folder, samples)])
    found = (
        f"on {len(samples)} sentences: log-probabilities differ from the source model's by "
        f"{errors.mean():.1e} on average, and by {errors.max():.1e} at most."
    )
    if not writer.accepts(errors):
        refusal = f"Nothing was written, as the export failed its check {found}\n{writer.caveat}"
        raise ExportError(refusal.strip())
    return found


def as_code(symbol: str) -> str:
    """A symbol of a framing as Python, where `source` and `target` are variables."""
    if symbol in ("{source}", "{target}"):
        return symbol.strip("{}")
    return f'f"{symbol}"' if "{" in symbol else f'"{symbol}"'
