"""What `--ddp-backend fully_sharded` changes: the wrapper, the optimizer and the saved state."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from fairscale.nn import enable_wrap
from fairseq import utils
from fairseq.distributed import utils as distributed_utils
from fairseq.optim.lr_scheduler import build_lr_scheduler

from fairseq_plugins.config.settings import StepSettings, half_dtype
from fairseq_plugins.optim.sharded_optimizer import ShardedOptimizer
from fairseq_plugins.training.model_setup import fsdp_options
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.shard_layout import Layout
from fsdp_mt.sharding.tree import Tree

logger = logging.getLogger(__name__)


def uses_cuda(cfg: Any) -> bool:
    return torch.cuda.is_available() and not cfg.common.cpu


class ShardedModel(FullyShardedDataParallel):
    """Our FSDP as fairseq's trainer and models expect to find it."""

    @property
    def unwrapped_module(self) -> torch.nn.Module:
        return self.module.module

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole weights on rank 0. Other ranks must call it too, and get only the buffers."""
        if args or kwargs:  # torch or fairscale, on its way through the modules
            return super().state_dict(*args, **kwargs)
        return Layout(self).state_dict()


@contextlib.contextmanager
def fsdp_enable_wrap(options: Any) -> Iterator[None]:
    """Make `fsdp_wrap` shard modules. fairseq passes only the `distributed_training` node."""
    cfg = options._get_root()
    dtype = half_dtype(cfg)
    size, ranks = fsdp_options(cfg).shard_group_size, options.distributed_world_size
    if size and ranks % size:  # only now is the number that a launcher has started known
        raise OptionError(
            f"--shard-group-size {size} doesn't divide the number of ranks, {ranks}. Set it to the "
            "number of ranks on one machine, or drop it."
        )
    with enable_wrap(
        wrapper_cls=ShardedModel,
        process_group=distributed_utils.get_data_parallel_group(),
        shard_group_size=size,
        compute_device=torch.device(
            f"cuda:{torch.cuda.current_device()}" if uses_cuda(cfg) else "cpu"
        ),
        compute_dtype=dtype,
        mixed_precision=dtype is not None,
        fp32_reduce_scatter=options.fp32_reduce_scatter and dtype is not None,
        reshard_after_forward=not options.no_reshard_after_forward,
        flatten_parameters=not options.not_fsdp_flatten_parameters,
        move_params_to_cpu=options.cpu_offload,
        state_dict_device=torch.device("cpu"),
    ):
        yield


class ShardedTrainer(Trainer):
    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        if utils.has_parameters(criterion):
            raise OptionError(
                "A criterion with parameters can't be sharded. Move them into the model, or use "
                "another --ddp-backend."
            )
        # fairseq's constructor refuses bf16 with FSDP, and has no other use for the setting then.
        bf16, cfg.common.bf16 = cfg.common.bf16, False
        try:
            super().__init__(cfg, task, model, criterion, quantizer)
        finally:
            cfg.common.bf16 = bf16
        self._step = StepSettings.of(cfg)
        self._criterion.to(self.device)
        if self._task_uses_ema:
            raise OptionError("This task runs the EMA model, which is sharded. Use legacy_ddp.")
        self._keeps: Any = fsdp_options(cfg).keep_on_device
        if self._keeps == "shards" and not cfg.distributed_training.cpu_offload:
            logger.warning(
                "--keep-on-device shards changes nothing without --cpu-offload, as the shards "
                "never leave the device."
            )

    @functools.cached_property
    def _tree(self) -> Tree:
        model = self.get_model()
        model._lazy_init()
        model._unit.tree.keeps = self._keeps
        return model._unit.tree

    def _update_context(self) -> AbstractContextManager[Any]:
        return self._tree.update()

    def _build_optimizer(self) -> None:
        self._optimizer = ShardedOptimizer(self.cfg, self.get_model())
        self._lr_scheduler = build_lr_scheduler(self.cfg.lr_scheduler, self._optimizer)
        self._lr_scheduler.step_update(0)

    def _clip(self, max_norm: float) -> float:
        """The norm comes out of an all-reduce, so the ranks can't disagree."""
        return self.optimizer.clip(max_norm)

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        # A rank that tried again after running out of memory would be out of step with the rest.
        return super().valid_step(sample, raise_oom or self.data_parallel_world_size > 1)

    # For programs that call the trainer's own `save_checkpoint`, which always writes a full one.
    always_call_state_dict_during_save_checkpoint = True
    should_save_checkpoint_on_current_rank = Trainer.is_data_parallel_master

    def _weights(self, gather: bool) -> dict[str, Any]:
        return self.layout.state_dict(gather=gather)

    def weight_shapes(self) -> dict[str, torch.Size]:
        return self.layout.shapes()

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        self.layout.load_state_dict(weights)
