"""Gives a checkpoint's embeddings a row for each symbol that the run adds after its own."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from torch import Tensor

from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint
from fairseq_plugins.checkpoints.stored_languages import language_tokens
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tag_symbol, tags_among
from fsdp_mt.serialization.stored_tensors import read_all, with_rows

logger = logging.getLogger(__name__)

TABLES = {
    "encoder.embed_tokens.weight": "source_symbols",
    "decoder.embed_tokens.weight": "target_symbols",
    "decoder.output_projection.weight": "target_symbols",
    "decoder.output_projection.bias": "target_symbols",
}
_SIDES = ("source_symbols", "target_symbols")


def added_symbols(checkpoint: Checkpoint, now: Mapping[str, Any]) -> list[str]:
    """Those that a task with the state `now` has after the checkpoint's. Empty if any id moves."""
    then = checkpoint.task_state
    if not (checkpoint.carries_vocabulary and "language_settings" in now):
        return []
    if any(now[side][: len(then[side])] != then[side] for side in _SIDES):
        return []
    return list(dict.fromkeys(each for side in _SIDES for each in now[side][len(then[side]) :]))


def takes_up_additions(checkpoint: Checkpoint, now: Mapping[str, Any]) -> bool:
    """Whether the task adds something, and only tags and the tokens of new languages."""
    if not (added := added_symbols(checkpoint, now)):
        return False
    settings, known = now["language_settings"], checkpoint.language_settings["langs"]
    tokens = language_tokens(settings | {"langs": [x for x in settings["langs"] if x not in known]})
    return set(added) <= {*tokens, *map(tag_symbol, tags_among(added))}


def grown(checkpoint: Checkpoint, now: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint for a task with the state `now`. It is unchanged unless all ids are kept."""
    if not (added := added_symbols(checkpoint, now)):
        return checkpoint

    settings, tags = now["language_settings"], ", ".join(tags_among(added))
    tokens = {get_lang_tok(code, settings["lang_tok_style"]) for code in settings["langs"]}
    logger.info(
        "Adding %d symbols to the model's %d. New languages: %s%s",
        *(len(added), len(checkpoint.task_state["target_symbols"])),
        ", ".join(symbol for symbol in added if symbol in tokens) or "none",
        tags and f". New tags: {tags}",
    )
    spellings = _spellings(checkpoint, now, added)

    def grow(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in TABLES if name in weights]
        tied = {id(weights[name]): name for name in names}
        larger = {
            key: _grow(weights[name], now[TABLES[name]], tokens, spellings)
            for key, name in tied.items()
        }
        return weights | {name: larger[id(weights[name])] for name in names}

    return checkpoint.with_vocabulary({side: now[side] for side in _SIDES}, grow)


def _spellings(
    checkpoint: Checkpoint, now: Mapping[str, Any], added: list[str]
) -> dict[str, list[str]]:
    """For each added piece, the pieces into which the checkpoint's own subwords split its text."""
    then, (model, target_model) = checkpoint.subwords, map(now.get, SUBWORD_KEYS)
    if not (then and model):
        return {}
    later, spellings = Subwords(model, target_model), dict[str, list[str]]()
    for old, new in zip(then.sides, later.sides, strict=False):
        pieces = sorted(set(added).intersection(new.pieces()))
        spellings |= zip(pieces, old.verbatim().encode(pieces) if pieces else (), strict=True)
    return spellings


def _grow(
    table: Tensor, symbols: list[str], tokens: set[str], spellings: Mapping[str, list[str]]
) -> Tensor:
    """Each new row is a mean of old ones, so its logit can't be the highest, and the output stays.

    A piece takes the rows that spelt it, and a language's token those of the other languages. All
    else, and text that the model couldn't spell, takes all rows.
    """
    old = read_all(table)
    mean = old.mean(dim=0)
    rows = {symbol: row for row, symbol in enumerate(symbols[: len(old)])}
    languages = [symbol for symbol in rows if symbol in tokens]
    new = mean.expand(max(0, len(symbols) - len(old)), *mean.shape).clone()
    for row, symbol in enumerate(symbols[len(old) :]):
        if parts := languages if symbol in tokens else spellings.get(symbol):
            new[row] = torch.stack([old[rows[x]] if x in rows else mean for x in parts]).mean(dim=0)
    return with_rows(table, new)
