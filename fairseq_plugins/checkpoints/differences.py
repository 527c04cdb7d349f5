"""What tells a checkpoint's model from the one that is to take it over."""

import logging
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from fairseq.data import Dictionary

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.checkpoints.stored_languages import TOKEN_SETTINGS
from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fairseq_plugins.config.nodes import Node, as_dict, flag

logger = logging.getLogger(__name__)

# Many of these leave every shape as it is, so the weights would load and mean something else.
ARCHITECTURE = re.compile(
    r"(en|de)coder_(layers|embed_dim|ffn_embed_dim|attention_heads|normalize_before|learned_pos)"
    r"|activation_fn|no_scale_embedding|layernorm_embedding|no_token_positional_embeddings"
    r"|no_decoder_final_norm|cross_self_attention|no_cross_attention"
    r"|share_all_embeddings|share_decoder_input_output_embed"
    rf"|{'|'.join(MARIAN_OPTIONS)}"
)
# The style only spells the tokens, so the vocabularies' comparison covers it.
_LANGUAGE_TOKENS = [name for name in TOKEN_SETTINGS if name != "lang_tok_style"]


def vocabulary_of(task: Any) -> dict[str, list[str]]:
    """The task's symbols, under the keys that `fsdp_translation` has in its state."""
    symbols = {}
    for side in ("source", "target"):
        try:
            dictionary = getattr(task, f"{side}_dictionary", None)
        except NotImplementedError:
            continue
        if isinstance(dictionary, Dictionary):
            symbols[f"{side}_symbols"] = dictionary.symbols
    return symbols


def differences(
    checkpoint: Checkpoint, model_node: Node, task_node: Node, task: Any, is_new_run: bool
) -> list[str]:
    """A new run, as in finetuning, may use the weights in another way, as long as they fit."""
    found = list(_architecture(checkpoint.options("model"), as_dict(model_node), is_new_run))
    if is_new_run and found:
        logger.warning("The checkpoint was trained with other options: %s", " ".join(found))
        found = []
    symbols = dict(checkpoint.task_state)
    if not is_new_run:
        symbols |= checkpoint.recorded_symbols
        then, now = checkpoint.options("task"), as_dict(task_node)
        shared = [key for key in _LANGUAGE_TOKENS if key in then and key in now]
        found += [_line(key, then[key], now[key]) for key in shared if then[key] != now[key]]
    return [*found, *vocabulary_differences(symbols, vocabulary_of(task))]


def vocabulary_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for side in ("source", "target"):
        theirs, ours = then.get(f"{side}_symbols"), now.get(f"{side}_symbols")
        if theirs and ours and theirs != ours:
            pairs = [(n, a, b) for n, (a, b) in enumerate(zip_longest(theirs, ours)) if a != b]
            shown = "; ".join(f"{n} is {a!r} there and {b!r} here" for n, a, b in pairs[:3])
            yield (
                f"Its {side} vocabulary ({len(theirs):,} symbols) is not this run's "
                f"({len(ours):,} symbols). {len(pairs):,} differ: {shown}."
            )


def architecture_differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Those between two `model` nodes."""
    return _architecture(then, now, is_new_run=False)


def _architecture(then: dict[str, Any], now: dict[str, Any], is_new_run: bool) -> Iterator[str]:
    then, now = flatten(then), flatten(now)
    for options in (then, now):
        options |= {name: bool(options.get(name)) for name in MARIAN_OPTIONS}
        if options.get("share_all_embeddings"):
            options["share_decoder_input_output_embed"] = True
    for key in sorted(filter(ARCHITECTURE.fullmatch, then.keys() & now.keys())):
        is_pruned = key.endswith("_layers") and now.get(f"{key}_to_keep")
        is_untied = is_new_run and key.startswith("share_") and then[key]
        is_known = then[key] is not None and now[key] is not None
        if is_known and str(then[key]) != str(now[key]) and not (is_pruned or is_untied):
            yield _line(key, then[key], now[key])


def _line(key: str, then: Any, now: Any) -> str:
    return f"{flag(key)} is {then} there and {now} here."
