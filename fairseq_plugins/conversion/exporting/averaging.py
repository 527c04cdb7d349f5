"""Chooses checkpoints, and loads their average with one model's worth of memory."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint
from fairseq_plugins.checkpoints.differences import architecture_differences
from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.checkpoints.stock_shards import SHARD_ENDING
from fairseq_plugins.checkpoints.stored_languages import TOKEN_SETTINGS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.inference.trained import load_trained, open_trained
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError, OptionError

_NUMBERED = re.compile(r"checkpoint(?:(\d+)|_(\d+)_(\d+))\.pt")  # by epoch, or by update


def choose_checkpoints(models: Sequence[Path], last: int | None) -> list[Path]:
    """The file that each model stands for, or a save directory's `last` numbered ones."""
    if last is None:
        return [find_checkpoint(model) for model in models]
    folder, *more = models
    if more or not folder.is_dir():
        raise OptionError(f"--last takes one save directory, not {' '.join(map(str, models))}.")
    names = {SHARD_ENDING.sub(".pt", path.name) for path in folder.iterdir()}
    # A checkpoint that is named after its epoch was saved at the end of it.
    numbered = sorted(
        (int(match[1] or match[2]), int(match[3]) if match[3] else math.inf, match[0])
        for match in filter(None, map(_NUMBERED.fullmatch, names))
    )
    if len(numbered) < last:
        raise CheckpointError(
            f"--last is {last}, but {folder} has only {len(numbered)} numbered checkpoints. A run "
            "keeps them with --save-interval-updates, or without --no-epoch-checkpoints."
        )
    return [folder / name for *_, name in numbered[-last:]]


@torch.no_grad()
def load_average(
    paths: Sequence[Path], trust: bool
) -> tuple[FsdpTranslationTask, Any, list[Pair], dict[str, Any]]:
    """The first checkpoint's task, model, directions and task state, with the mean weights."""
    first, *others = (open_trained(path, trust) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if found := list(_differences(first, other)):
            raise CheckpointError(
                "\n".join([f"{path} can't be averaged with {paths[0]}.", *found[:5]])
            )
    task, model, pairs = load_trained(first)
    for name, parameter in model.named_parameters():  # which lists a tied one once
        for other in others:
            parameter += other.weights[name]
        parameter /= len(paths)
        if not parameter.isfinite().all():
            raise CheckpointError(
                f"The weights {name} hold inf or NaN, so training had diverged. Export an earlier "
                "checkpoint."
            )
    return task, model, pairs, first.task_state


def _differences(first: Checkpoint, other: Checkpoint) -> Iterator[str]:
    """As in the other messages about checkpoints, `first` is there and `other` is here."""
    there, here = first.task_state, other.task_state
    if any(there[key] != here[key] for key in ("source_symbols", "target_symbols")):
        yield "Their vocabularies differ, so the same rows stand for other tokens."
    elif any(there.get(key) != here.get(key) for key in SUBWORD_KEYS):
        yield "Their subword models differ."
    for name in TOKEN_SETTINGS:
        values = [each.language_settings[name] for each in (first, other)]
        if values[0] != values[1]:
            yield "{} is {} there and {} here.".format(flag(name), *values)
    options = (each.options("model") for each in (first, other))
    yield from architecture_differences(*options)
    for name, tensor in first.weights.items():
        if name.endswith((".weight", ".bias")):
            shape = tuple(other.weights[name].shape) if name in other.weights else "missing"
            if shape != tuple(tensor.shape):
                yield f"{name} is {tuple(tensor.shape)} there and {shape} here."
