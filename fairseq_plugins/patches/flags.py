"""Adds the flags of the `fsdp` node, and frees `--bf16` from TPUs."""

import argparse
import dataclasses
import sys
from typing import Any

from fairseq import options
from fairseq.dataclass import utils
from fairseq.registry import REGISTRIES
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, open_dict

from _fsdp_mt_hook.options import FsdpOptions
from _fsdp_mt_hook.user_dirs import load_from_flags
from fairseq_plugins.adapters.config_adapter import has_flag
from fairseq_plugins.adapters.replacing import stock_function
from fairseq_plugins.finetuning.configuring import parse_for_finetuning
from fairseq_plugins.launch.trust import bind_trust

_stock_parse = stock_function(options, "parse_args_and_arch")
_stock_convert = stock_function(utils, "convert_namespace_to_omegaconf")

_FIELDS = {f"fsdp_{field.name}": field for field in dataclasses.fields(FsdpOptions)}


def parse_args_and_arch(
    parser: argparse.ArgumentParser, input_args: list[str] | None = None, *args: Any, **kwargs: Any
) -> Any:
    """fairseq has no place for a plugin's general flags, and takes `--bf16` to mean `--tpu`."""
    load_from_flags(input_args)
    if not has_flag(parser, "--trust-checkpoint"):
        group = parser.add_argument_group("fsdp-mt")
        for dest, field in _FIELDS.items():
            if has_flag(parser, "--max-update") or field.name == "trust_checkpoint":
                settings: dict[str, Any] = dict(field.metadata, dest=dest, default=field.default)
                group.add_argument(settings.pop("flag"), **settings)

    words = set(sys.argv[1:] if input_args is None else input_args)
    if {"--fp16", "--bf16"} <= words:
        raise SystemExit("fsdp-mt: --fp16 and --bf16 exclude each other. Keep one.")
    parsed = parse_for_finetuning(_stock_parse, parser, input_args, *args, **kwargs)
    namespace = parsed[0] if isinstance(parsed, tuple) else parsed
    if getattr(namespace, "bf16", False) and "--tpu" not in words:
        namespace.tpu = False
    bind_trust(getattr(namespace, "fsdp_trust_checkpoint", False))
    return parsed


def convert_namespace_to_omegaconf(args: argparse.Namespace) -> DictConfig:
    """fairseq carries over only the flags of its own nodes."""
    _offer_plain_components(args)
    cfg = _stock_convert(args)
    with open_dict(cfg):
        cfg.fsdp = {
            field.name: getattr(args, dest, field.default) for dest, field in _FIELDS.items()
        }
    return cfg


def _offer_plain_components(args: argparse.Namespace) -> None:
    """fairseq asks Hydra for the config of `--bpe bytes`, though it has no options and so none."""
    for group in ("bpe", "tokenizer", "scoring"):
        name, known = getattr(args, group, None), REGISTRIES[group]
        if name in known["registry"] and name not in known["dataclass_registry"]:
            ConfigStore.instance().store(name, {"_name": name}, group, package=group)
