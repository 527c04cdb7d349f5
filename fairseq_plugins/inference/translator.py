"""Translates raw text with nothing but a checkpoint."""

import logging
import textwrap
from collections.abc import Iterable
from pathlib import Path

import torch

from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.inference.decoding import DecodingJob, Found
from fairseq_plugins.inference.trained import load_trained, open_trained
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)


class Translator:
    """A trained model, on the GPU if there is one.

    Args:
        model: a checkpoint, a save directory for its best one, or an export for fairseq.
        trust_checkpoint: load it even if it holds pickled objects, which can run any code.

    Attributes:
        languages: those that it has tokens for.
        pairs: the directions that it was trained on.
        tags: the corpora that it has tags for.
    """

    def __init__(self, model: str | Path, trust_checkpoint: bool = False) -> None:
        checkpoint = open_trained(find_checkpoint(Path(model)), trust_checkpoint)
        self._task, self._model, self.pairs = load_trained(checkpoint)
        self.languages: list[str] = list(self._task.langs)
        self.tags: list[str] = list(self._task.tags)
        self._reported: set[Pair] = set()
        if self._task.subwords is None:
            logger.warning(
                "The model has no subword model, so text must be tokenized as its data was."
            )
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model.to(self._device)

    def task(self, pair: Pair, tag: str | None = None) -> FsdpTranslationTask:
        """The task for one direction. Raises if the model doesn't know a language or the tag."""
        return self._task.for_direction(pair, tag)

    @torch.no_grad()
    def translate(
        self, lines: Iterable[str], pair: Pair | str, beam: int = 5, tag: str | None = None
    ) -> list[str]:
        """One translation for each line, in order. An empty line stays empty.

        Args:
            pair: the direction, like "en-de".
            tag: the corpus whose tag each line gets.
        """
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string. Pass [text].")
        if beam < 1:
            raise OptionError(f"The beam must be at least 1, not {beam}.")
        if isinstance(pair, str):
            pair, *more = parse_pairs(pair)
            if more:
                raise OptionError(f"translate takes one direction, not {1 + len(more)}.")
        job = DecodingJob(self.task(pair, tag), list(lines), self._model, {"beam": beam})
        if pair not in self.pairs and pair not in self._reported:
            self._reported.add(pair)
            trained = textwrap.shorten(", ".join(map(str, self.pairs)), 200, placeholder=" ...")
            logger.warning("The model was trained on %s, but not on %s.", trained, pair)

        found: Found = {}
        for batch in job.batches():
            found |= job.decode(batch, self._model, self._device)
        job.warn_of_truncation(found)
        return job.lines(found)
