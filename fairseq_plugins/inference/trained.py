"""Builds a task and a model from nothing but a checkpoint."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from fairscale.nn import enable_wrap, wrap
from omegaconf import OmegaConf
from torch.overrides import TorchFunctionMode

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.checkpoints.reading import open_model
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.shard_layout import Layout


def open_trained(path: Path, trust: bool, share: tuple[int, int] = (0, 1)) -> Checkpoint:
    """A checkpoint that carries its vocabulary, with its weights still on disk."""
    checkpoint = open_model(path, share, trust)
    checkpoint.require_vocabulary(
        "Decode it with fairseq-generate and --user-dir, or convert it with `fsdp-mt import`."
    )
    return checkpoint


def load_trained(checkpoint: Checkpoint) -> tuple[FsdpTranslationTask, Any, list[Pair]]:
    """Its task, its model on the CPU, and the directions that it was trained on."""
    task, pairs = load_task(checkpoint)
    return task, load_model(checkpoint, task, torch.float32), pairs


def load_task(checkpoint: Checkpoint) -> tuple[FsdpTranslationTask, list[Pair]]:
    task_state = checkpoint.task_state
    trained = task_state.get("directions") or task_state["language_settings"]["lang_pairs"]
    pairs = parse_pairs(",".join(trained))
    cfg = inference_config(source_lang=pairs[0].source, target_lang=pairs[0].target)
    return FsdpTranslationTask.from_state(to_stock_args(cfg), task_state), pairs


def load_model(checkpoint: Checkpoint, task: FsdpTranslationTask, dtype: torch.dtype) -> Any:
    with _building_in(dtype), _WithoutRandomWeights():
        model = task.build_model(_options(checkpoint), from_checkpoint=True)
    model.load_state_dict(checkpoint.weights)
    model.make_generation_fast_()
    return model.to(dtype)


def load_sharded(
    checkpoint: Checkpoint,
    task: FsdpTranslationTask,
    dtype: torch.dtype,
    device: torch.device,
    group: Any,
) -> Any:
    """Each layer is sharded as soon as it exists, and each rank reads only its own slices."""
    options = _options(checkpoint)
    options.min_params_to_wrap = 0
    with (
        _WithoutRandomWeights(),
        enable_wrap(
            wrapper_cls=_WithoutMasters,
            process_group=group,
            compute_device=device,
            compute_dtype=dtype,
            mixed_precision=dtype != torch.float32,
            prefetch=False,
        ),
    ):
        model = wrap(task.build_model(options, from_checkpoint=True))
    if len(model.unit_tree().units) == 1:
        raise OptionError(
            f"{checkpoint.path} has no layers that fairseq shards. Drop --shard-weights."
        )
    weights = dict(checkpoint.weights)
    model.upgrade_state_dict(weights)
    with torch.no_grad():
        Layout(model).load_state_dict(weights)
    return model.eval()


def _options(checkpoint: Checkpoint) -> Any:
    options = checkpoint.model_node
    return options if isinstance(options, argparse.Namespace) else OmegaConf.create(options)


@contextlib.contextmanager
def _building_in(dtype: torch.dtype) -> Iterator[None]:
    """So that a 16-bit model never takes the memory of an fp32 one."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _WithoutMasters(FullyShardedDataParallel):
    """fairscale shards only fp32 weights, but nothing here needs more than the compute type."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for shard in self.params:
            shard.data = shard.data.to(self.compute_dtype)


class _WithoutRandomWeights(TorchFunctionMode):
    """Drawing them would take longer than reading the weights that replace them."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))
