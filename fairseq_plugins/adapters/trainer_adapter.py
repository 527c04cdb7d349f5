"""fairseq's `Trainer`, with public names for the private parts that ours overrides or calls."""

import abc
import functools
import math
import time
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer
from fairseq.optim.lr_scheduler import build_lr_scheduler
from fairseq.trainer import Trainer as StockTrainer

from fsdp_mt.distributed import collectives
from fsdp_mt.sharding.shard_layout import Layout

Log = dict[str, Any]


class TrainerAdapter(StockTrainer, abc.ABC):
    # Each look at fairseq's config takes as long as several kernel launches.
    data_parallel_world_size = functools.cached_property(StockTrainer.data_parallel_world_size.fget)
    data_parallel_rank = functools.cached_property(StockTrainer.data_parallel_rank.fget)

    _dummy_batch: Any
    _optimizer: Any
    _optim_history: list[dict[str, Any]] | None

    # What fairseq calls, and a subclass decides.

    @abc.abstractmethod
    def own_optimizer(self) -> FairseqOptimizer | None:
        """A new optimizer, or None to have fairseq build its own."""

    @abc.abstractmethod
    def own_ema(self) -> Any:
        """A new moving average of the weights, or None to have fairseq build its own."""

    @abc.abstractmethod
    def prepare_validation_sample(self, sample: Any) -> tuple[Any, bool]:
        """The sample on the device, and whether a dummy has taken its place."""

    @abc.abstractmethod
    def log_validation_batch(self, logs: list[Log], sample_size: float) -> Log:
        """Add the ranks' logs to the meters, and return the summed log."""

    def _build_optimizer(self) -> None:
        self._optimizer = self.own_optimizer()
        if self._optimizer is None:
            super()._build_optimizer()
        else:
            self._lr_scheduler = build_lr_scheduler(self.cfg.lr_scheduler, self._optimizer)
            self._lr_scheduler.step_update(0)

    def _build_ema(self) -> None:
        self._ema = self.own_ema()
        if self._ema is None:
            super()._build_ema()

    def _prepare_sample(self, sample: Any, is_dummy: bool = False) -> tuple[Any, bool]:
        return self.prepare_validation_sample(sample)

    def _reduce_and_log_stats(self, logging_outputs: list[Log], sample_size: float) -> Log:
        return self.log_validation_batch(logging_outputs, sample_size)

    # What fairseq has, and a subclass needs.

    @functools.cached_property
    def layout(self) -> Layout:
        """Where this rank holds each of the unsharded model's parameters."""
        return Layout(self.get_model())

    @property
    def group(self) -> Any:
        """The data-parallel ranks, also where this one is alone."""
        is_alone = self.data_parallel_world_size == 1
        return collectives.SingleProcess() if is_alone else self.data_parallel_process_group

    @functools.cached_property
    def task_uses_ema(self) -> bool:
        """Whether the task runs the moving average as a model of its own."""
        return getattr(self.task, "uses_ema", False) and self.cfg.ema.store_ema

    @property
    def dummy_batch(self) -> Any:
        """What a rank computes on when it has run out of data. It is a string until one is set."""
        return self._dummy_batch

    @property
    def optimizer_history(self) -> list[dict[str, Any]]:
        """An entry for each earlier run that this one continues."""
        return self._optim_history or []

    @optimizer_history.setter
    def optimizer_history(self, history: list[dict[str, Any]]) -> None:
        self._optim_history = history

    def parts_built_so_far(self) -> tuple[FairseqOptimizer | None, Any]:
        """The optimizer and the EMA. Their public names would build what doesn't exist yet."""
        return self._optimizer, self._ema

    def own_training_time(self) -> float:
        return self._local_cumulative_training_time()

    def set_training_time(self, mean_of_ranks: float) -> None:
        self._cumulative_training_time = mean_of_ranks

    def restart_clock(self, earlier_training_time: float) -> None:
        self._previous_training_time, self._start_time = earlier_training_time, time.time()

    def cast_sample(self, sample: Any) -> Any:
        """The sample with its floats in the run's precision."""
        return self._fp_convert_sample(sample)

    def sum_over_ranks(
        self, logs: list[Log], *values: Any, are_dummies: bool
    ) -> tuple[list[Log], Any]:
        """All ranks' logs, and the sum of each value. The logs of dummy batches are left out."""
        return self._aggregate_logging_outputs(logs, *values, ignore=are_dummies)

    def log_metrics(self, logs: list[Log], sample_size: float) -> Log:
        """Have the task and the criterion add the logs to the meters. Returns the summed log."""
        return super()._reduce_and_log_stats(logs, sample_size)

    def agreed_norm(self, norm: torch.Tensor) -> float:
        """The gradient's norm as a number. Replicas on GPUs must all have the same."""
        if self._grad_norm_buf is None:
            return float(norm)
        norms = self._grad_norm_buf.zero_()
        norms[self.data_parallel_rank] = norm
        first, *others = collectives.all_reduce(norms, self.group).tolist()
        if any(abs(other - first) / (first + 1e-6) >= 1e-6 for other in others):
            self._check_grad_norms(norm)  # which raises, with each rank's
        return first if math.isfinite(sum(others)) else math.nan
