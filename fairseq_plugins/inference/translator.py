"""Translates raw text with nothing but a checkpoint."""

import argparse
import logging
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.reading import find_checkpoint, open_checkpoint
from fairseq_plugins.checkpoints.stored_config import sanitize_config
from fairseq_plugins.inference.decoding import DecodingJob, Found
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import CheckpointError, OptionError

logger = logging.getLogger(__name__)


class Translator:
    """A trained model, on the GPU if there is one.

    Args:
        model: a checkpoint, a save directory for its best one, or an export for fairseq.
        trust_checkpoint: load it even if it holds pickled objects, which can run any code.

    Attributes:
        languages: those that it has tokens for.
        pairs: the directions that it was trained on.
    """

    def __init__(self, model: str | Path, trust_checkpoint: bool = False) -> None:
        state = open_trained(find_checkpoint(Path(model)), trust_checkpoint)
        self._task, self._model, self.pairs = load_trained(state)
        self.languages: list[str] = list(self._task.langs)
        self._reported: set[Pair] = set()
        if self._task.subwords is None:
            logger.warning(
                "The model has no subword model, so text must be tokenized as its data was."
            )
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model.to(self._device)

    def task(self, pair: Pair) -> FsdpTranslationTask:
        """The task for one direction. Raises if the model doesn't know a language."""
        return self._task.for_direction(pair)

    @torch.no_grad()
    def translate(self, lines: Iterable[str], pair: Pair | str, beam: int = 5) -> list[str]:
        """One translation for each line, in order. An empty line stays empty.

        Args:
            pair: the direction, like "en-de".
        """
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string. Pass [text].")
        if beam < 1:
            raise OptionError(f"The beam must be at least 1, not {beam}.")
        if isinstance(pair, str):
            pair, *more = parse_pairs(pair)
            if more:
                raise OptionError(f"translate takes one direction, not {1 + len(more)}.")
        job = DecodingJob(self.task(pair), list(lines), self._model, {"beam": beam})
        if pair not in self.pairs and pair not in self._reported:
            self._reported.add(pair)
            trained = textwrap.shorten(", ".join(map(str, self.pairs)), 200, placeholder=" ...")
            logger.warning("The model was trained on %s, but not on %s.", trained, pair)

        found: Found = {}
        for batch in job.batches():
            found |= job.decode(batch, self._model, self._device)
        return job.lines(found)


def open_trained(path: Path, trust: bool) -> dict[str, Any]:
    """A checkpoint that carries its vocabulary, with its weights still on disk."""
    state = open_checkpoint(path, trust=trust)
    sanitize_config(state, path)
    if "language_settings" not in (state.get("task_state") or {}):
        raise CheckpointError(
            f"{path} doesn't carry its vocabulary, as it wasn't trained with the task "
            "fsdp_translation. Decode it with fairseq-generate and --user-dir, or convert it with "
            "`fsdp-mt import`."
        )
    return state


def load_trained(state: dict[str, Any]) -> tuple[FsdpTranslationTask, Any, list[Pair]]:
    """Its task, its model on the CPU, and the directions that it was trained on."""
    task_state = state["task_state"]
    trained = task_state.get("directions") or task_state["language_settings"]["lang_pairs"]
    pairs = parse_pairs(",".join(trained))
    cfg = inference_config(source_lang=pairs[0].source, target_lang=pairs[0].target)
    task = FsdpTranslationTask.from_state(to_stock_args(cfg), task_state)

    options = state["cfg"]["model"]
    options = options if isinstance(options, argparse.Namespace) else OmegaConf.create(options)
    model = task.build_model(options, from_checkpoint=True)
    model.load_state_dict(state["model"])
    model.make_generation_fast_()
    return task, model, pairs
