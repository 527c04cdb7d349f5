"""The options that fairseq's ways of decoding accept, and then don't read or can't apply."""

import logging
from collections.abc import Iterator
from typing import Any, Literal

from fairseq.data import Dictionary
from omegaconf import DictConfig

from fairseq_plugins.config.nodes import as_dict, flag, get_option, set_option
from fairseq_plugins.tasks.generating.search_options import (
    DEFAULTS,
    search_problems,
    search_warnings,
)
from fsdp_mt.errors import OptionError, suggest

logger = logging.getLogger(__name__)

Caller = Literal["fairseq-generate", "fairseq-interactive", "from_pretrained"]

# With their defaults.
_ONLY_FOR_FILES = {
    "common_eval.quiet": False,
    "common_eval.results_path": None,
    "dataset.gen_subset": "test",
    "generation.prefix_size": 0,
    "generation.sacrebleu": False,
}
_FAIL_IN_PRINTING = ("print_step", "retain_iter_history", "replace_unk")


def settle(caller: Caller, search: DictConfig, root: DictConfig | None) -> None:
    """Refuse or warn, and change the options that the caller is yet to read."""
    values = {key: search[key] for key in search if key != "targets"}
    spell = str if caller == "from_pretrained" else flag
    problems = [*search_problems(values, spell), *_problems(caller, values, root)]
    if problems:
        raise OptionError("\n".join(problems))
    warnings = list(search_warnings(values, spell))
    for name in sorted(values.keys() - DEFAULTS.keys() - {"prefix_allowed_tokens_fn"}):
        warnings.append(f"The search has no option {name}.{suggest(name, DEFAULTS)}")
    if values.get("replace_unk") is not None:
        warnings.append(f"{spell('replace_unk')} doesn't work with this task, so <unk> stays.")
    if root is not None and caller == "from_pretrained":
        if values.get("retain_dropout") and not root.generation.retain_dropout:
            warnings.append("retain_dropout has no effect here. Give it to from_pretrained.")
        if values.get("prefix_size"):
            warnings.append("prefix_size has no effect, as there is no reference to take it from.")
    elif root is not None:
        warnings += _command_warnings(caller, root)
        for name in _FAIL_IN_PRINTING:
            set_option(search, name, DEFAULTS[name])
        if search.sacrebleu and _scorer(root) == "bleu":  # the flag only silences a warning
            set_option(root, "scoring", {"_name": "sacrebleu"})
    for warning in warnings:
        logger.warning("%s", warning)


def check_language_model(model: Any, target: Dictionary) -> None:
    """Its probabilities are added to the translation's, token by token."""
    own = getattr(getattr(model, "decoder", None), "dictionary", None)
    if own is not None and own.symbols != target.symbols:
        raise OptionError(
            f"The dictionary of --lm-path has {len(own)} symbols, and is not the target's, which "
            f"has {len(target)}. It must also end in the language tokens, in the same order."
        )


def _scorer(root: DictConfig) -> str | None:
    return get_option(get_option(root, "scoring"), "_name")


def _problems(caller: Caller, search: dict[str, Any], root: DictConfig | None) -> Iterator[str]:
    is_soft = str(search.get("print_alignment")) == "soft"
    if caller == "fairseq-generate":
        if is_soft and search.get("score_reference"):
            yield "--score-reference gives only hard alignments. Use --print-alignment hard."
        return
    if search.get("lm_path"):
        yield f"{caller} doesn't load a language model. For --lm-path, use fairseq-generate."
    if caller == "fairseq-interactive":
        if is_soft:
            yield f"{caller} prints only hard alignments. For soft ones, use fairseq-generate."
        if (get_option(get_option(root, "dataset"), "num_shards") or 1) > 1:
            yield f"{caller} translates every line, whatever --num-shards says. Split the input."


def _command_warnings(caller: Caller, root: DictConfig) -> Iterator[str]:
    bpe = as_dict(root.bpe) if isinstance(root.bpe, DictConfig) else {}
    if root.common.bf16:
        yield f"{caller} doesn't read --bf16. It computes in fp32, or with --fp16."
    if bpe.get("sentencepiece_alpha") is not None and not bpe["sentencepiece_enable_sampling"]:
        yield "--sentencepiece-alpha has no effect without --sentencepiece-enable-sampling."
    if caller == "fairseq-interactive":
        for key, usual in _ONLY_FOR_FILES.items():
            node, name = key.split(".")
            if root[node][name] != usual:
                yield f"{caller} doesn't read {flag(name)}. fairseq-generate does."
        if _scorer(root) != "bleu":
            yield f"{caller} doesn't read --scoring. fairseq-generate does."
        return
    if bpe.get("sentencepiece_enable_sampling"):
        yield f"--sentencepiece-enable-sampling has no effect, as {caller} reads binarized data."
    if (ranks := root.distributed_training.distributed_world_size) > 1:
        yield (
            f"{caller} starts no ranks. It translates only the share of rank "
            f"{root.distributed_training.distributed_rank} of {ranks}."
        )
    if root.generation.sacrebleu and _scorer(root) not in ("bleu", "sacrebleu"):
        yield f"--sacrebleu has no effect with --scoring {_scorer(root)}."
