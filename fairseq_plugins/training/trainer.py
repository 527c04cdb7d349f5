"""The update step, for a model that each rank holds whole."""

import contextlib
import functools
import logging
import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq import utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.logging import metrics
from fairseq.optim import FP16Optimizer
from fairseq.trainer import Trainer as StockTrainer

from fairseq_plugins.config.settings import StepSettings
from fairseq_plugins.launch import signals
from fairseq_plugins.models.compiling import compile_model
from fairseq_plugins.models.layer_drop import KeyedLayerDrop
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training import uploading
from fairseq_plugins.training.ema import Ema
from fairseq_plugins.training.logged_values import read_tensors, takes_numbers
from fairseq_plugins.training.model_setup import apply_fsdp_options, fsdp_options
from fairseq_plugins.training.monitors.best_metric import check_best_metric
from fairseq_plugins.training.monitors.memory import MemoryPeaks
from fairseq_plugins.training.monitors.scores import ValidationScores
from fairseq_plugins.training.monitors.utilization import Utilization
from fairseq_plugins.training.persistence import saving
from fairseq_plugins.training.persistence.resumable import NamedStateTrainer
from fairseq_plugins.training.worker_state import keep_state_from_workers
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import TrainingError
from fsdp_mt.randomness import seed_micro_batch

logger = logging.getLogger(__name__)

_Log = dict[str, Any]


class _Sums(NamedTuple):
    """What one rank's micro-batches of an update have given, besides their gradients."""

    logs: list[_Log]
    are_dummies: bool
    sample_size: Any
    work: np.ndarray  # see `Utilization.count`


class Trainer(NamedStateTrainer):
    """fairseq's trainer with a step that counts every real batch, and seldom waits."""

    _dummy_batch: Any

    # Each look at fairseq's config takes as long as several kernel launches.
    data_parallel_world_size = functools.cached_property(StockTrainer.data_parallel_world_size.fget)
    data_parallel_rank = functools.cached_property(StockTrainer.data_parallel_rank.fget)

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        apply_fsdp_options(model, cfg)
        super().__init__(cfg, task, model, criterion, quantizer)
        self._layer_drops = [m for m in model.modules() if isinstance(m, KeyedLayerDrop)]
        self._step = StepSettings.of(cfg)
        self._packer = uploading.Packer.for_run(
            getattr(model, "unwrapped_module", model), criterion, self.device, self._step.rows
        )
        if fsdp_options(cfg).compile_layers:
            compile_model(model, criterion, self._step.rows)
        self._logs_numbers = takes_numbers(task, criterion)
        self._utilization = Utilization()
        self._iterators: dict[str, Any] = {}
        self._was_signalled = False  # on any rank
        self._memory = MemoryPeaks()
        keep_state_from_workers(self)
        self._scores: ValidationScores | None = None
        self._unscored: str | None = None  # the subset whose validation has just begun
        if not cfg.dataset.disable_validation:
            check_best_metric(cfg, task, criterion)
            if isinstance(task, FsdpTranslationTask) and task.args.eval_bleu:
                self._scores = ValidationScores(cfg.dataset, task, model)

    @metrics.aggregate("train")
    def train_step(self, samples: list[Any], raise_oom: bool = False) -> _Log | None:
        """One update from these micro-batches. Returns its log, or None if it was dropped."""
        self._stop_if_signalled()
        saving.finish_writing(wait=False)
        for index, layers in enumerate(self._layer_drops):
            layers.key = (self._step.seed, self.get_num_updates(), index)
        self.model.train()
        self.criterion.train()
        self.zero_grad()
        metrics.log_start_time("train_wall", priority=800, round=0)
        try:
            with self._update_context():
                sums = self._accumulate(samples)
            log = self._update(sums)
        except OverflowError as error:
            logger.info("Gradients overflowed in fp16, so the update is dropped; %s", error)
            log = None
        except RuntimeError as error:
            if raise_oom or not _is_out_of_memory(error):
                raise
            self._survive_out_of_memory(error)
            log = None
        if self._step.dtype == torch.float16:
            scale = self.optimizer.scaler.loss_scale
            metrics.log_scalar("loss_scale", scale, priority=700, round=4, weight=0)
        metrics.log_stop_time("train_wall")
        if self._was_signalled:
            # The loop may yet validate and save as it would have, but the time may not be enough.
            logger.info(
                "A signal has come: saving and stopping after %d updates.", self._num_updates
            )
            iterator = self._iterators["train"]
            self._save_for_signal = saving.saver_for_signal(self.cfg.checkpoint, self, iterator)
            self._save_for_signal()
        return log

    def _stop_if_signalled(self) -> None:
        if self._was_signalled:
            if self._has_unsaved_validation:  # which patience and the scheduler have counted
                self._save_for_signal()
            raise signals.Stop

    def _accumulate(self, samples: list[Any]) -> _Sums:
        """Sum the gradients of the micro-batches.

        A rank that has run out of data computes on a dummy batch, which counts for nothing.
        """
        logs: list[_Log] = []
        sample_size, work = 0, np.zeros(3)
        for index, given in enumerate(samples):
            self._seed(index)
            sample, batch, is_dummy = self._upload(given)
            with self._backward_context(is_last=index + 1 == len(samples)):
                size, log = self._micro_batch(sample, batch, is_dummy)
            # fairseq sums tensors and numbers apart, so every rank must have the same kind.
            sample_size += size * (not is_dummy)
            if not is_dummy:
                logs.append(log)
                work += self._utilization.count(given, batch)
        # A dummy batch's log still tells which keys there are to sum.
        return _Sums(logs or [log], not logs, sample_size, work)

    def _seed(self, index: int) -> None:
        """By the micro-batch's place in the update, which is the same on any number of ranks."""
        place = index * self.data_parallel_world_size + self.data_parallel_rank
        seed_micro_batch((self._step.seed, self.get_num_updates(), place), self._gpus)

    def _upload(self, sample: Any) -> tuple[Any, PackedBatch | None, bool]:
        """The sample on the device, its packed form, and whether it is a dummy."""
        is_dummy = sample is None or len(sample) == 0
        if is_dummy:
            sample = self._dummy_batch
        if isinstance(sample, str):
            raise TrainingError(
                "A rank has no batch, as there are fewer batches than ranks. Use smaller ones."
            )
        if isinstance(self._dummy_batch, str):
            self._dummy_batch = sample
        sample = self._packer(sample) if self._packer else sample
        if self._step.casts_on_host:
            sample = self._fp_convert_sample(sample)
        return *uploading.upload(sample, self.device, self._step.dtype), is_dummy

    def reset_dummy_batch(self, batch: Any) -> None:
        self._dummy_batch = self._packer(batch) if self._packer and batch != "DUMMY" else batch

    def _prepare_sample(self, sample: Any, is_dummy: bool = False) -> tuple[Any, bool]:
        """For fairseq's `valid_step`."""
        sample, _, is_dummy = self._upload(sample)
        return sample, is_dummy

    def _micro_batch(
        self, sample: Any, batch: PackedBatch | None, is_dummy: bool
    ) -> tuple[Any, _Log]:
        """One forward and backward pass. Returns its sample size and its log."""
        extras = {"ema_model": self.ema.get_model()} if self._task_uses_ema else {}
        return self.task.train_step(
            sample=sample,
            model=self.model,
            criterion=self.criterion,
            optimizer=self.optimizer,
            update_num=self.get_num_updates(),
            ignore_grad=is_dummy,
            **extras,
        )[1:]

    def _sum_over_ranks(self, own: _Sums) -> tuple[list[_Log], float]:
        """All ranks' logs and sample size. All else that they share travels with them."""
        ranks = self.data_parallel_world_size
        if self.cuda:
            self._note_gpu_memory()
        peaks = self._memory.table(self.data_parallel_rank, ranks)
        state = self._local_cumulative_training_time(), signals.was_signalled()
        logs, sums = own.logs, (own.sample_size, np.array([*state, *own.work, *peaks.flat]))
        if ranks > 1:
            logs, sums = self._aggregate_logging_outputs(
                logs, sums[0], torch.from_numpy(sums[1]), ignore=own.are_dummies
            )
        if self._logs_numbers:
            logs, (sample_size, others) = read_tensors([logs, sums], self.device)
        else:
            sample_size, others = read_tensors(sums, self.device)
        if ranks > 1:
            self._cumulative_training_time = float(others[0]) / ranks
        self._was_signalled = bool(others[1])
        self._utilization.log(others[2:5])
        self._memory.log(others[5:].reshape(peaks.shape))
        return logs, float(sample_size)

    @functools.cached_property
    def _gpus(self) -> list[torch.device]:
        return [torch.device("cuda", torch.cuda.current_device())] if self.cuda else []

    def begin_epoch(self, epoch: int) -> None:
        if self.cuda and not self._utilization.is_measured:
            count = self.data_parallel_world_size * len(self._gpus)
            self._utilization.measure(
                self.get_model(), self.layout, self._step.dtype, self._gpus[0], count
            )
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._gpus[0])
        super().begin_epoch(epoch)

    @property
    def _task_uses_ema(self) -> bool:
        return getattr(self.task, "uses_ema", False) and self.cfg.ema.store_ema

    def _update_context(self) -> AbstractContextManager[Any]:
        """Surrounds an update's micro-batches."""
        return contextlib.nullcontext()

    def _backward_context(self, is_last: bool) -> AbstractContextManager[Any]:
        if is_last or not hasattr(self.model, "no_sync"):
            return contextlib.nullcontext()
        return self.model.no_sync()

    def _update(self, sums: _Sums) -> _Log:
        self._reduce_gradients()
        logs, sample_size = self._sum_over_ranks(sums)
        # The gradients are a mean over ranks of sums over tokens.
        self.optimizer.multiply_grads(self.data_parallel_world_size / (sample_size or 1.0))
        norm = self._clip(self._step.clip_norm)
        if not math.isfinite(norm):
            raise TrainingError(
                f"The gradient of update {self.get_num_updates() + 1} is not finite. Lower the "
                "learning rate, lengthen the warm-up or set --clip-norm, and resume."
            )
        try:
            self.task.optimizer_step(self.optimizer, self.model, self.get_num_updates())
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Memory ran out in the optimizer's step: {error}\nAdd ranks or --cpu-offload."
            ) from error

        self.set_num_updates(self.get_num_updates() + 1)
        if self._step.has_ema:
            self.ema.step(self.get_model(), self.get_num_updates())
            metrics.log_scalar("ema_decay", self.ema.get_decay(), priority=10000, round=5, weight=0)
        period = self._step.empty_cache_period
        if self.cuda and period > 0 and (self.get_num_updates() - 1) % period == 0:
            torch.cuda.empty_cache()
        return self._reduce_and_log_stats(logs, sample_size, norm)

    def _reduce_gradients(self) -> None:
        self.optimizer.all_reduce_grads(self.model)
        if utils.has_parameters(self.criterion):
            self.optimizer.all_reduce_grads(self.criterion)

    def _clip(self, max_norm: float) -> float:
        """Clip the gradients, and return their norm, on which the replicas must agree."""
        norm = self.clip_grad_norm(max_norm)
        if self._grad_norm_buf is None:
            return float(norm)
        norms = self._grad_norm_buf.zero_()
        norms[self.data_parallel_rank] = norm
        first, *others = collectives.all_reduce(norms, self.group).tolist()
        if any(abs(other - first) / (first + 1e-6) >= 1e-6 for other in others):
            self._check_grad_norms(norm)  # which raises, with each rank's
        return first if math.isfinite(sum(others)) else math.nan

    def _reduce_and_log_stats(
        self, logging_outputs: list[_Log], sample_size: float, grad_norm: Any = None
    ) -> _Log:
        if grad_norm is not None:  # fairseq's code for these needs a tensor
            metrics.log_speed("ups", 1.0, priority=100, round=2)
            metrics.log_scalar("gnorm", grad_norm, priority=400, round=3)
            if (limit := self._step.clip_norm) > 0:
                metrics.log_scalar("clip", 100.0 * (grad_norm > limit), priority=500, round=1)
        log = super()._reduce_and_log_stats(logging_outputs, sample_size)
        # Not in `reduce_metrics`, whose meters are made anew for each step, in quadratic time.
        if directions := getattr(self.task, "direction_log", None):
            directions.log(logging_outputs, with_shares=grad_norm is not None)
        return log

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        # fairseq's loop has no hook that runs both inside its meters and before it reads them.
        subset, self._unscored = self._unscored, None
        if self._scores and subset:
            self._scores.log(subset, self.get_model(), self.group, self.device)
        return super().valid_step(sample, raise_oom)

    def _note_gpu_memory(self) -> None:
        free = self.cuda_env.total_memory_in_GB - self._memory.note_gpus(self._gpus) / 2**30
        metrics.log_scalar("gb_free", free, priority=1500, round=1, weight=0)

    def _survive_out_of_memory(self, error: RuntimeError) -> None:
        if self.data_parallel_world_size > 1:
            # The other ranks are waiting in a collective, where no message can reach them.
            raise TrainingError(
                f"Rank {self.data_parallel_rank} ran out of memory in update "
                f"{self.get_num_updates() + 1}: {error}\nLower --max-tokens and raise "
                "--update-freq, or add --checkpoint-activations, and resume."
            ) from error
        logger.warning("Out of memory, so the update is dropped: %s", error)
        self.zero_grad()
        if self.cuda:
            torch.cuda.empty_cache()

    def zero_grad(self) -> None:
        super().zero_grad()
        if isinstance(self.optimizer, FP16Optimizer) and self.optimizer.scaler is None:
            # In bf16, fairseq forgets to reset this after a step that has applied it.
            self.optimizer._multiply_factor = 1.0

    def _build_optimizer(self) -> None:
        if not self.cuda:
            self.cfg.common.fp16_no_flatten_grads = True  # fairseq flattens them GPU by GPU
        super()._build_optimizer()

    def _build_ema(self) -> None:
        if self._task_uses_ema:
            super()._build_ema()
        elif self.cfg.ema.store_ema:
            self._ema = Ema(self.get_model(), self.cfg.ema)

    def get_train_iterator(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_signalled()
        return self._replace_iterator("train", super().get_train_iterator(*args, **kwargs))

    def get_valid_iterator(self, subset: str, *args: Any, **kwargs: Any) -> Any:
        self._unscored, self._has_unsaved_validation = subset, True
        return self._replace_iterator(subset, super().get_valid_iterator(subset, *args, **kwargs))

    def _replace_iterator(self, split: str, iterator: Any) -> Any:
        """End the last iterator's data workers. The garbage collector would wait 5 s for each."""
        uploading.pack_while_collating(iterator, self._packer)
        last, self._iterators[split] = self._iterators.get(split, iterator), iterator
        if last is not iterator and isinstance(last, EpochBatchIterator):
            if last.dataloader is not None:
                last.dataloader._iterator = None
            last._cur_epoch_itr = None
        return iterator


def _is_out_of_memory(error: RuntimeError) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(
        phrase in text for phrase in ("out of memory", "can't allocate memory")
    )
