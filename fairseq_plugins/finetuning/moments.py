"""The optimizer's state for the rows that a resumed run adds to its embeddings.

Adam's bias correction has long ended. From a second moment of 0, a new row's steps would be
several times too large, and from a frequent token's, it would hardly move for thousands of
updates. So it takes that of old rows whose gradients are like its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from torch import Tensor

from fairseq_plugins.checkpoints.contents import Checkpoint, State
from fairseq_plugins.checkpoints.stored_languages import language_tokens
from fairseq_plugins.finetuning.growth import TABLES
from fsdp_mt.serialization.stored_tensors import read_all, with_rows

# The state by which Adam, AMSGrad, Adamax, Adagrad, Adadelta and Adafactor divide a step.
_DIVISORS = ("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "sum", "square_avg", "exp_avg_sq_row")
_SAMPLED_ROWS = 4096


def grown_optimizer(named: State, checkpoint: Checkpoint, now: Mapping[str, Any]) -> State:
    """The named state of a checkpoint, for a task with the state `now` that adds symbols."""
    state, tokens = dict(named["state"]), set(language_tokens(checkpoint.language_settings))
    is_tied, predicted = checkpoint.options("model").get("share_all_embeddings"), _predicted(now)
    for name in TABLES.keys() & state.keys():
        shape, symbols = checkpoint.weights[name].shape, now[TABLES[name]]
        known = [row for row, symbol in enumerate(symbols[: shape[0]]) if symbol in tokens]
        # As a target, a token gets a far larger gradient than as an input.
        is_input = TABLES[name] == "source_symbols" and not is_tied
        are_alike = [is_input or symbol in predicted for symbol in symbols[shape[0] :]]
        state[name] = dict(state[name])
        for key, value in state[name].items():
            if key in _DIVISORS:
                state[name][key] = with_rows(value, _divisors(value, known, are_alike))
            elif getattr(value, "shape", None) == shape:
                zeros = torch.zeros(len(are_alike), *shape[1:], dtype=value.dtype)
                state[name][key] = with_rows(value, zeros)
    return named | {"state": state}


def _predicted(task_state: Mapping[str, Any]) -> set[str]:
    """The language tokens with which the run's targets start."""
    settings = task_state["language_settings"]
    if settings["lang_tok_replacing_bos_eos"] or not (spec := settings["langtoks"]["main"][1]):
        return set()
    targets = {pair.split("-")[1] for pair in settings["lang_pairs"]}
    return {get_lang_tok(code, settings["lang_tok_style"], spec) for code in targets}


def _divisors(stored: Tensor, known: list[int], are_alike: Sequence[bool]) -> Tensor:
    """The mean of the `known` language tokens' rows for those like them, and else the median."""
    old = read_all(stored)
    median = old[:: 1 + len(old) // _SAMPLED_ROWS].median(dim=0).values
    new = median.expand(len(are_alike), *median.shape).clone()
    if known:  # which the model may never have used
        new[torch.tensor(are_alike, dtype=torch.bool)] = old[known].mean(dim=0).maximum(median)
    return new
