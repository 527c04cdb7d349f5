"""How the ranks share a model: the interface between the step and each way of doing that."""

import abc
import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from fairseq import utils
from fairseq.optim import FairseqOptimizer

from fairseq_plugins.adapters.trainer_adapter import Log, TrainerAdapter
from fairseq_plugins.checkpoints.contents import Weights
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.sharding.shard_layout import Layout


class Strategy(abc.ABC):
    """It is chosen once for a run. The step then calls it, and never asks which one it is."""

    trainer: TrainerAdapter

    places_model = False  # if true, fairseq neither moves the model to a device nor wraps it
    can_retry_alone = True  # whether a rank may repeat a forward pass that ran out of memory

    # Setting up.

    def required_options(self) -> dict[str, Any]:
        """Options that it sets for the whole run, by keys like `optimizer.use_old_adam`."""
        return {}

    def hidden_options(self) -> dict[str, Any]:
        """Options that it carries out itself. fairseq's constructor gets a copy with these off."""
        return {}

    def attach(self, trainer: TrainerAdapter) -> None:
        """Called once, when fairseq's constructor has run."""
        self.trainer = trainer

    def gpus(self) -> list[torch.device]:
        """Those on which this rank computes."""
        return [torch.device("cuda", torch.cuda.current_device())] if self.trainer.cuda else []

    def build_optimizer(self) -> FairseqOptimizer | None:
        """None leaves that to fairseq."""
        return None

    # An update, in order.

    def drop_gradients(self) -> None:  # noqa: B027 (optional)
        """Those that the optimizer doesn't know."""

    def update_context(self) -> AbstractContextManager[Any]:
        """Surrounds an update's micro-batches."""
        return contextlib.nullcontext()

    def backward_context(self, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds one micro-batch."""
        if is_last or not hasattr(self.trainer.model, "no_sync"):
            return contextlib.nullcontext()
        return self.trainer.model.no_sync()

    def micro_batch(
        self, sample: Any, batch: PackedBatch | None, is_dummy: bool
    ) -> tuple[Any, Log]:
        """One forward and backward pass. Returns its sample size and its log."""
        trainer = self.trainer
        extras = {"ema_model": trainer.ema.get_model()} if trainer.task_uses_ema else {}
        return trainer.task.train_step(
            sample=sample,
            model=trainer.model,
            criterion=trainer.criterion,
            optimizer=trainer.optimizer,
            update_num=trainer.get_num_updates(),
            ignore_grad=is_dummy,
            **extras,
        )[1:]

    def reduce_gradients(self) -> None:
        """Leave the optimizer with the mean of the ranks' gradients."""
        self.trainer.optimizer.all_reduce_grads(self.trainer.model)
        if utils.has_parameters(self.trainer.criterion):
            self.trainer.optimizer.all_reduce_grads(self.trainer.criterion)

    @abc.abstractmethod
    def clip(self, max_norm: float) -> float:
        """Clip the gradients, unless `max_norm` is 0. Returns their norm before that."""

    def after_step(self) -> None:  # noqa: B027 (optional)
        """The optimizer has just changed the weights."""

    # The state, under the unsharded model's names.

    def optimizer_layout(self) -> Layout:
        """The model's layout, which must know each tensor that the optimizer steps."""
        return self.trainer.layout

    @abc.abstractmethod
    def weights(self, gather: bool) -> Weights:
        """In fp32 wherever the run has them so. Every rank must call it.

        Args:
            gather: whether rank 0 gets whole tensors, or each rank a `Slice` of a sharded one.
        """

    @abc.abstractmethod
    def weight_shapes(self) -> dict[str, torch.Size]: ...

    @abc.abstractmethod
    def load_weights(self, weights: Weights) -> None: ...
