"""Gives a checkpoint's embeddings a row for each symbol that the run adds after its own."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from torch import Tensor

from fairseq_plugins.checkpoints.contents import Checkpoint

logger = logging.getLogger(__name__)

_TABLES = {
    "encoder.embed_tokens.weight": "source_symbols",
    "decoder.embed_tokens.weight": "target_symbols",
    "decoder.output_projection.weight": "target_symbols",
}


def grown(checkpoint: Checkpoint, now: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint for a task with the state `now`. It is unchanged unless all ids are kept."""
    then, sides = checkpoint.task_state, set(_TABLES.values())
    if not (checkpoint.carries_vocabulary and "language_settings" in now):
        return checkpoint
    is_kept = all(now[side][: len(then[side])] == then[side] for side in sides)
    if not is_kept or all(len(now[side]) == len(then[side]) for side in sides):
        return checkpoint

    settings = now["language_settings"]
    tokens = {get_lang_tok(code, settings["lang_tok_style"]) for code in settings["langs"]}
    added = now["target_symbols"][len(then["target_symbols"]) :]
    logger.info(
        "Adding %d symbols to the model's %d. New languages: %s",
        *(len(added), len(then["target_symbols"])),
        ", ".join(symbol for symbol in added if symbol in tokens) or "none",
    )

    def grow(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in _TABLES if name in weights]
        tied = {id(weights[name]): name for name in names}
        larger = {key: _grow(weights[n], now[_TABLES[n]], tokens) for key, n in tied.items()}
        return weights | {name: larger[id(weights[name])] for name in names}

    return checkpoint.with_vocabulary({side: now[side] for side in sides}, grow)


def _grow(table: Tensor, symbols: list[str], tokens: set[str]) -> Tensor:
    """New rows start at the mean, whose logit can't be the highest. So the output stays as it was.

    A language's token starts at the mean of the other languages' tokens.
    """
    larger = torch.empty(len(symbols), table.size(1), dtype=table.dtype)
    old = larger[: len(table)].copy_(table)
    larger[len(old) :] = old.mean(dim=0)
    rows = [row for row, symbol in enumerate(symbols) if symbol in tokens]
    if known := [row for row in rows if row < len(old)]:
        larger[rows[len(known) :]] = old[known].mean(dim=0)
    return larger
