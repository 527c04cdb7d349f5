"""Gives a checkpoint's embeddings a row for each symbol that the run adds after its own."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from torch import Tensor

from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint, Weights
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
    starts = _starts(checkpoint, now, set(added))

    def grow(table: Tensor, side: str) -> Tensor:
        return _grow(table, now[side], tokens, starts[side])

    symbols = {side: now[side] for side in _SIDES}
    return checkpoint.with_vocabulary(symbols, lambda weights: map_tables(weights, grow))


def map_tables(weights: Weights, change: Callable[[Tensor, str], Tensor]) -> Weights:
    """The weights with `change(table, side)` for each of `TABLES`. Tied ones stay tied."""
    names = [name for name in TABLES if name in weights]
    tied = {id(weights[name]): name for name in names}
    changed = {key: change(weights[name], TABLES[name]) for key, name in tied.items()}
    return weights | {name: changed[id(weights[name])] for name in names}


class _Start(NamedTuple):
    """What the new rows of one side's tables start from."""

    spellings: dict[str, list[str]]  # of a piece, in the checkpoint's own pieces
    blanks: set[str]  # of an OPUS-MT model's other vocabulary, whose rows here mean nothing


def _starts(checkpoint: Checkpoint, now: Mapping[str, Any], added: set[str]) -> dict[str, _Start]:
    then, (model, target_model) = checkpoint.subwords, map(now.get, SUBWORD_KEYS)
    if not (then and model):
        return dict.fromkeys(_SIDES, _Start({}, set()))
    later, published = Subwords(model, target_model), checkpoint.task_state.get("hf_symbols")
    own = []
    for side, (old, new) in enumerate(((then, later), (then.target, later.target))):
        blanks = (
            {*published[1 - side]}.difference(published[side], old.pieces()) if published else set()
        )
        pieces = sorted((added | blanks).intersection(new.pieces()))
        splits = old.verbatim().encode(pieces) if pieces else []
        own.append(_Start(dict(zip(pieces, splits, strict=True)), blanks))
    # A table may serve both sides.
    shared = {x: split for each in own for x, split in each.spellings.items() if x in added}
    return {
        side: _Start(shared | each.spellings, each.blanks)
        for side, each in zip(_SIDES, own, strict=True)
    }


def _grow(table: Tensor, symbols: list[str], tokens: set[str], start: _Start) -> Tensor:
    """Each new row is a mean of old ones, so its logit can't be the highest, and the output stays.

    A piece takes the rows that spelt it, and a language's token those of the other languages. All
    else, and text that the model couldn't spell, takes all rows.
    """
    old = read_all(table)
    rows = {x: row for row, x in enumerate(symbols[: len(old)]) if x not in start.blanks}
    mean = (old[list(rows.values())] if start.blanks else old).mean(dim=0)
    languages = [symbol for symbol in rows if symbol in tokens]

    def first_value(symbol: str) -> Tensor:
        parts = languages if symbol in tokens else start.spellings.get(symbol, ())
        vectors = [old[rows[part]] if part in rows else mean for part in parts]
        return torch.stack(vectors).mean(dim=0) if vectors else mean

    if filled := start.blanks & start.spellings.keys():
        table = old.clone()
        for row, symbol in enumerate(symbols[: len(old)]):
            if symbol in filled:
                table[row] = first_value(symbol)
    new = list(map(first_value, symbols[len(old) :]))
    return with_rows(table, torch.stack(new)) if new else table
