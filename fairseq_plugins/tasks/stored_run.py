"""The options of `fairseq-validate`, which lays its flags over the config in a checkpoint."""

import argparse
import logging
import os

from omegaconf import DictConfig

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.config.nodes import as_dict, flag, get_option
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)

# The flags that the command takes and doesn't read, with what to do instead.
_UNREAD = {
    "dataset.max_tokens_valid": "Use --max-tokens.",
    "dataset.batch_size_valid": "Use --batch-size.",
    "dataset.max_valid_steps": "It takes the whole subset.",
    "dataset.combine_valid_subsets": "List the subsets in --valid-subset.",
    "dataset.gen_subset": "Use --valid-subset.",
    "dataset.num_shards": "Use --distributed-world-size.",
    "common.bf16": "It computes in fp32, or with --fp16.",
    "task.eval_bleu": "Use `fsdp-mt evaluate`.",
}


def is_stored_config(cfg: DictConfig, checkpoint: Checkpoint) -> bool:
    """Whether it is the checkpoint's. That of a command that decodes has no model of its own."""
    name = get_option(get_option(cfg, "model"), "_name")
    return name is not None and name == checkpoint.options("model").get("_name")


def forget_files_of_training(args: argparse.Namespace, checkpoint: Checkpoint) -> None:
    """The checkpoint has what they held, and they may be gone."""
    stored = checkpoint.options("task")
    if args.lang_dict == stored.get("lang_dict"):
        args.lang_dict = None
    for name in ("fixed_dictionary", "source_dict", "target_dict"):
        if (path := getattr(args, name)) and path == stored.get(name) and not os.path.isfile(path):
            setattr(args, name, None)


def directions_to_validate(
    args: argparse.Namespace, task: DictConfig, checkpoint: Checkpoint
) -> list[Pair]:
    """Those of --lang-pairs, or else of the run. -s and -t choose among them, or name another."""
    stored, trained = checkpoint.options("task"), checkpoint.language_settings["lang_pairs"]
    given = {name for name, value in as_dict(task).items() if value != stored.get(name)}
    source, target = args.source_lang, args.target_lang
    if "lang_pairs" in given:  # it takes the place of the run's own -s and -t
        source = source if "source_lang" in given else None
        target = target if "target_lang" in given else None
    if source and target:
        return [Pair(source, target)]
    is_usable = "lang_pairs" in given or set(args.lang_pairs or ()) <= set(trained)
    names = args.lang_pairs if args.lang_pairs and is_usable else trained
    if "lang_pairs" not in given and len(names) < len(trained):  # an import stores only one
        logger.warning("Validating only %s. For other directions, add --lang-pairs.", *names[:1])
    pairs = parse_pairs(",".join(names))
    chosen = [p for p in pairs if source in (None, p.source) and target in (None, p.target)]
    if not chosen:
        raise OptionError(
            f"None of {', '.join(names)} goes {f'from {source}' if source else f'into {target}'}. "
            "Give both -s and -t, or --lang-pairs."
        )
    return chosen


def warn_of_unread_flags(cfg: DictConfig, checkpoint: Checkpoint) -> None:
    for key, advice in _UNREAD.items():
        node, name = key.split(".")
        stored = checkpoint.options(node)
        value = get_option(get_option(cfg, node), name)
        # A limit for validation follows training's, unless it is given.
        followed = name.endswith("_valid") and get_option(cfg.dataset, name[: -len("_valid")])
        if name in stored and value and value not in (stored[name], followed):
            logger.warning("fairseq-validate doesn't read %s. %s", flag(name), advice)
