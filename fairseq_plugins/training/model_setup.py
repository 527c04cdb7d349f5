"""Applies `--freeze`, `--recompute-policy` and `--fsdp-trace` to a model that has been built."""

import logging
import re
from typing import Any

from torch import nn

from _fsdp_mt_hook.options import FsdpOptions
from fsdp_mt.checkpoint_activations.wrapper import recomputation_of
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.freezing import freeze
from fsdp_mt.sharding.runtime import trace
from fsdp_mt.sharding.shard_layout import Layout, clean_name

logger = logging.getLogger(__name__)

_USUAL_ROW_WIDTH = 128  # attention is then under 3% of Transformer-big's arithmetic
_POLICY = re.compile(r"all|selective|every:(?P<period>[1-9][0-9]*)")


def fsdp_options(cfg: Any) -> FsdpOptions:
    """The `fsdp` node, with the values that other options imply."""
    options = FsdpOptions(**(cfg.get("fsdp") or {}))
    if options.cuda_graph or options.compile_layers:
        options.row_width = options.row_width or _USUAL_ROW_WIDTH
    if options.cuda_graph and options.keep_on_device == "none":
        options.keep_on_device = "whole"
    return options


def policy_problem(policy: str | None) -> str | None:
    if policy and not _POLICY.fullmatch(policy):
        return f"--recompute-policy can't be {policy!r}. Use all, every:N or selective."
    return None


def apply_fsdp_options(model: nn.Module, cfg: Any) -> None:
    """Layers are wrapped as they are built, before they have names. This is what needs names."""
    options = fsdp_options(cfg)
    if options.trace:
        trace.setLevel(logging.DEBUG)
    if options.freeze:
        logger.info("froze %d tensors", len(freeze(model, options.freeze)))
    recomputed = _apply_policy(model, options.recompute_policy)

    logger.info(
        "%s trained parameters, %d FSDP units, %d recomputed layers",
        f"{sum(entry.shape.numel() for entry in Layout(model).trained()):,}",
        sum(isinstance(module, FullyShardedDataParallel) for module in model.modules()),
        recomputed,
    )


def _apply_policy(model: nn.Module, policy: str | None) -> int:
    """Returns the number of modules that are recomputed."""
    layers = [
        (clean_name(path), recomputation)
        for path, module in model.named_modules()
        if (recomputation := recomputation_of(module))
    ]
    if policy and not layers:
        raise OptionError("This architecture can't recompute its layers. Drop --recompute-policy.")
    match = _POLICY.fullmatch(policy or "all")
    period = int(match["period"] or 1) if match else 1
    count = 0
    for name, recomputation in layers:
        depth = name.rpartition(".")[2]
        if depth.isdigit() and int(depth) % period:
            recomputation.remove()
        else:
            recomputation.name = name
            recomputation.selective |= policy == "selective"
            count += 1
    return count
