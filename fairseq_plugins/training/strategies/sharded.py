"""`--ddp-backend fully_sharded`: each rank holds a slice of every weight, and steps that."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from fairseq import utils

from fairseq_plugins.adapters.trainer_adapter import TrainerAdapter
from fairseq_plugins.checkpoints.contents import Weights
from fairseq_plugins.config.settings import ShardingSettings
from fairseq_plugins.optim.sharded_optimizer import ShardedOptimizer
from fairseq_plugins.training.strategy import Strategy
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding.tree import Tree


class Sharded(Strategy):
    def __init__(self, settings: ShardingSettings, criterion: Any) -> None:
        if utils.has_parameters(criterion):
            raise OptionError(
                "A criterion with parameters can't be sharded. Move them into the model, or use "
                "another --ddp-backend."
            )
        self._settings = settings

    def hidden_options(self) -> dict[str, Any]:
        # Our FSDP casts the weights itself. fairseq refuses bf16, which fairscale's lacks.
        return {"common.bf16": False} if self._settings.dtype == torch.bfloat16 else {}

    def attach(self, trainer: TrainerAdapter) -> None:
        super().attach(trainer)
        if trainer.task_uses_ema:
            raise OptionError("This task runs the EMA model, which is sharded. Use legacy_ddp.")
        trainer.get_criterion().to(trainer.device)
        # A rank that tried again would be out of step with the others' gathers.
        self.can_retry_alone = trainer.data_parallel_world_size == 1

    @functools.cached_property
    def tree(self) -> Tree:
        tree = self.trainer.get_model().unit_tree()
        tree.keeps = self._settings.keeps
        return tree

    def build_optimizer(self) -> ShardedOptimizer:
        return ShardedOptimizer(self.trainer.cfg, self.trainer.get_model())

    def update_context(self) -> AbstractContextManager[Any]:
        return self.tree.update()

    def clip(self, max_norm: float) -> float:
        """The norm comes out of an all-reduce, so the ranks can't disagree."""
        return self.trainer.optimizer.clip(max_norm)

    def weights(self, gather: bool) -> Weights:
        return self.trainer.layout.state_dict(gather=gather)

    def weight_shapes(self) -> dict[str, torch.Size]:
        return self.trainer.layout.shapes()

    def load_weights(self, weights: Weights) -> None:
        self.trainer.layout.load_state_dict(weights)
