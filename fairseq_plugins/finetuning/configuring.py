"""Puts the model's options into a run's flags or its Hydra config.

Only a run that names no architecture gets the model's, and its placing of language tokens. The
languages and their ids are always the model's.
"""

import argparse
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from fairseq_plugins.adapters.config_adapter import has_flag
from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.config.modes import fsdp_options
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.finetuning.base_model import base_of_run, refuse_own_folder
from fairseq_plugins.finetuning.fixed_options import architecture_of, name_of, refuse_contradictions
from fairseq_plugins.finetuning.language_tokens import take_languages, token_options
from fsdp_mt.errors import CheckpointError, FsdpMtError, OptionError, describe

logger = logging.getLogger(__name__)

_TASK = "fsdp_translation"


def parse_for_finetuning(
    parse: Callable[..., Any],
    parser: argparse.ArgumentParser,
    words: list[str] | None,
    *args: Any,
    modify_parser: Callable[[argparse.ArgumentParser], None] | None = None,
    **kwargs: Any,
) -> Any:
    """fairseq's `parse_args_and_arch`, with the model's options as the defaults of the flags."""
    is_training = has_flag(parser, "--max-update")
    first = parser.parse_known_args(words)[0] if is_training else None
    if first is None or first.arch or not first.finetune_from_model:
        return parse(parser, words, *args, modify_parser=modify_parser, **kwargs)

    try:
        model, saving = Path(first.finetune_from_model), CheckpointSettings.read(first)
        refuse_own_folder(model, saving)
        base = base_of_run(model, saving, first.fsdp_trust_checkpoint)
        defaults = {"arch": name_of(base), "task": _TASK} | architecture_of(base.options)
        defaults |= token_options(base, {})

        def modify(parser: argparse.ArgumentParser) -> None:
            if modify_parser:
                modify_parser(parser)
            parser.set_defaults(**defaults)

        parsed = parse(parser, words, *args, modify_parser=modify, **kwargs)
        refuse_contradictions(base, vars(parsed[0] if isinstance(parsed, tuple) else parsed))
    except FsdpMtError as error:
        raise SystemExit(describe(error)) from error
    return parsed


def take_architecture(cfg: DictConfig, pending: Mapping[str, Any] | None = None) -> None:
    """Fill in a Hydra config's `model` node, and the task's language tokens.

    Args:
        pending: values that are yet to be set in the other nodes, by keys like `task.data`.
    """

    def node(name: str) -> dict[str, Any]:
        values = OmegaConf.to_container(cfg[name], resolve=True) if cfg.get(name) else {}
        keys = [(key.split(".", 1), value) for key, value in (pending or {}).items()]
        return values | {parts[-1]: value for parts, value in keys if parts[0] == name}

    if not isinstance(cfg.model, DictConfig) or ("_name" in cfg.model and cfg.model._name):
        return
    saving = CheckpointSettings.read(argparse.Namespace(**node("checkpoint")))
    if saving.finetune_from_model == "???":
        raise OptionError("No model is given. Add checkpoint.finetune_from_model=MODEL.")
    if saving.finetune_from_model:
        model = Path(saving.finetune_from_model)
        refuse_own_folder(model, saving)
        base = base_of_run(model, saving, bool(node("fsdp").get("trust_checkpoint")))
        given = flatten(OmegaConf.to_container(cfg.model, resolve=True))
        given = {key: value for key, value in given.items() if value is not None}
        tokens = {key: value for key, value in node("task").items() if "_positions" not in key}
        refuse_contradictions(base, tokens | given)
        with open_dict(cfg):
            cfg.model = {"_name": name_of(base)} | architecture_of(base.options) | given
            if tokens.get("_name") == _TASK:
                for name, value in token_options(base, tokens).items():
                    cfg.task[name] = value


def take_task(cfg: DictConfig, stock_only_feature: str | None) -> None:
    """Fill in the `task` node, once the run's files are known to exist.

    Args:
        stock_only_feature: the flag, if any, for which fairseq's own trainer loads the weights.
    """
    saving = CheckpointSettings.read(cfg.checkpoint)
    if not saving.finetune_from_model or getattr(cfg.task, "_name", None) != _TASK:
        return
    model = Path(saving.finetune_from_model)
    try:
        base = base_of_run(model, saving, fsdp_options(cfg).trust_checkpoint)
    except CheckpointError:
        return  # it is stock fairseq's, and the run has the options; or loading reports its fault
    is_resumed = base.path == SaveDir(saving).last
    if is_resumed and not _is_within(base.origin, model):
        logger.warning(
            "%s is resumed, though it wasn't finetuned from %s. To start from that model, choose "
            "another --save-dir (checkpoint.save_dir in a recipe).",
            *(base.path, model),
        )
    adds_symbols = take_languages(cfg.task, base)
    if stock_only_feature and adds_symbols:
        raise OptionError(
            f"A run with {stock_only_feature} can't add languages or pieces to a model. Drop it."
        )
    if stock_only_feature and model.is_dir():
        cfg.checkpoint.finetune_from_model = str(find_checkpoint(model))


def _is_within(origin: str | None, model: Path) -> bool:
    """A run on fairseq's own trainer records a folder as the checkpoint in it."""
    return origin is not None and Path(origin).resolve().is_relative_to(model.resolve())
