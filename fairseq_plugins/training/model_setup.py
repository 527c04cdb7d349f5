"""The memory savers, in the order in which a model gets them.

fairseq's `main` builds the model inside `sharding_layers`. Each layer is

1. wrapped for recomputation, if the model's options ask for that, and then
2. sharded, and its shard offloaded, before the next layer exists. So no rank holds more than one
   layer whole, and any number of ranks starts from the same weights.

Only the finished model has names for its parameters and layers. `finish_model` then

3. freezes parameters,
4. takes recomputation off the layers that its policy leaves out, and
5. marks the layers for compilation.
"""

import logging
from contextlib import AbstractContextManager
from typing import Any

import torch
from fairscale.nn import enable_wrap
from fairseq.distributed.utils import get_data_parallel_group
from torch import nn

from fairseq_plugins.config.settings import ModelSettings, ShardingSettings
from fairseq_plugins.models.compiling import compile_model
from fsdp_mt.batching.shape import Shape
from fsdp_mt.checkpoint_activations.wrapper import recomputation_of
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.freezing import freeze
from fsdp_mt.sharding.runtime import trace
from fsdp_mt.sharding.shard_layout import Layout, clean_name

logger = logging.getLogger(__name__)


def sharding_layers(settings: ShardingSettings, ranks: int) -> AbstractContextManager[None]:
    """Within this, fairseq's `fsdp_wrap` shards a module."""
    size, is_mixed = settings.group_size, settings.dtype != torch.float32
    if size and ranks % size:  # only now is the number that a launcher has started known
        raise OptionError(
            f"--shard-group-size {size} doesn't divide the number of ranks, {ranks}. Set it to the "
            "number of ranks on one machine, or drop it."
        )
    device = f"cuda:{torch.cuda.current_device()}" if settings.on_gpu else "cpu"
    return enable_wrap(
        wrapper_cls=ShardedModel,
        process_group=get_data_parallel_group(),
        shard_group_size=size,
        compute_device=torch.device(device),
        compute_dtype=settings.dtype if is_mixed else None,
        mixed_precision=is_mixed,
        fp32_reduce_scatter=settings.reduces_in_fp32 and is_mixed,
        reshard_after_forward=settings.reshards_after_forward,
        flatten_parameters=settings.flattens,
        move_params_to_cpu=settings.offloads,
        state_dict_device=torch.device("cpu"),
    )


def finish_model(
    model: nn.Module, criterion: Any, settings: ModelSettings, rows: Shape | None
) -> None:
    if settings.trace:
        trace.setLevel(logging.DEBUG)
    if settings.freeze:
        logger.info("froze %d tensors", len(freeze(model, settings.freeze)))
    recomputed = _apply_recompute_policy(model, settings)
    if settings.compile_layers:
        compile_model(model, criterion, rows)
    logger.info(
        "%s trained parameters, %d FSDP units, %d recomputed layers",
        f"{sum(entry.shape.numel() for entry in Layout(model).trained()):,}",
        sum(isinstance(module, FullyShardedDataParallel) for module in model.modules()),
        recomputed,
    )


def _apply_recompute_policy(model: nn.Module, settings: ModelSettings) -> int:
    """Returns the number of modules that are recomputed."""
    layers = [
        (clean_name(path), recomputation)
        for path, module in model.named_modules()
        if (recomputation := recomputation_of(module))
    ]
    if settings.recompute_policy and not layers:
        raise OptionError("This architecture can't recompute its layers. Drop --recompute-policy.")
    count = 0
    for name, recomputation in layers:
        depth = name.rpartition(".")[2]
        if depth.isdigit() and int(depth) % settings.recompute_period:
            recomputation.remove()
        else:
            recomputation.name = name
            recomputation.selective |= settings.recompute_policy == "selective"
            count += 1
    return count


class ShardedModel(FullyShardedDataParallel):
    """Our FSDP as fairseq's trainer and models expect to find it."""

    @property
    def unwrapped_module(self) -> nn.Module:
        return self.module.module

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole weights on rank 0. Other ranks must call it too, and get only the buffers."""
        if args or kwargs:  # torch or fairscale, on its way through the modules
            return super().state_dict(*args, **kwargs)
        return Layout(self).state_dict()
