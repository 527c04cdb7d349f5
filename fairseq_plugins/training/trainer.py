"""The update step, for a model that each rank holds whole."""

import contextlib
import functools
import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.checkpoint_utils import prune_state_dict
from fairseq.data.iterators import EpochBatchIterator
from fairseq.logging import metrics
from fairseq.optim import FP16Optimizer
from fairseq.trainer import Trainer as StockTrainer

from fairseq_plugins.models.layer_drop import KeyedLayerDrop
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training import optimizer_state, resume, saving, signals
from fairseq_plugins.training.best_metric import check_best_metric
from fairseq_plugins.training.capture import capture
from fairseq_plugins.training.ema import Ema
from fairseq_plugins.training.memory import MemoryPeaks
from fairseq_plugins.training.savers import apply_fsdp_options
from fairseq_plugins.training.scores import ValidationScores
from fsdp_mt.errors import TrainingError
from fsdp_mt.sharding import collectives
from fsdp_mt.sharding.layout import Layout

logger = logging.getLogger(__name__)

_Log = dict[str, Any]


class Trainer(StockTrainer):
    """fairseq's trainer with a step that counts every real batch, and state keyed by name."""

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        apply_fsdp_options(model, cfg)
        super().__init__(cfg, task, model, criterion, quantizer)
        self._layer_drops = [m for m in model.modules() if isinstance(m, KeyedLayerDrop)]
        self._iterators: dict[str, Any] = {}
        self._was_signalled = False  # on any rank
        self._has_unsaved_validation = False
        self._memory = MemoryPeaks()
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
        self._set_seed()
        for index, layers in enumerate(self._layer_drops):
            layers.key = (self.cfg.common.seed, self.get_num_updates(), index)
        self.model.train()
        self.criterion.train()
        self.zero_grad()
        metrics.log_start_time("train_wall", priority=800, round=0)
        try:
            log = self._update(*self._accumulate(samples))
        except OverflowError as error:
            logger.info("Gradients overflowed in fp16, so the update is dropped; %s", error)
            log = None
        except RuntimeError as error:
            if raise_oom or not _is_out_of_memory(error):
                raise
            self._survive_out_of_memory(error)
            log = None
        if self.cfg.common.fp16:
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

    def _accumulate(self, samples: list[Any]) -> tuple[list[_Log], float]:
        """Sum the gradients of the micro-batches. Returns all ranks' logs and sample size.

        A rank that has run out of data computes on a dummy batch, which counts for nothing.
        """
        extras = {"ema_model": self.ema.get_model()} if self._task_uses_ema else {}
        logs: list[_Log] = []
        sample_size = 0.0
        for index, sample in enumerate(samples, 1):
            sample, is_dummy = self._prepare_sample(sample)
            with self._backward_context(is_last=index == len(samples)):
                size, log = self.task.train_step(
                    sample=sample,
                    model=self.model,
                    criterion=self.criterion,
                    optimizer=self.optimizer,
                    update_num=self.get_num_updates(),
                    ignore_grad=is_dummy,
                    **extras,
                )[1:]
            if not is_dummy:
                logs.append(log)
                sample_size += float(size)

        signalled = float(signals.was_signalled())
        peaks = self._memory.table(
            self.data_parallel_rank, self.data_parallel_world_size, self.cuda
        )
        if self.data_parallel_world_size > 1:
            sums = (sample_size, self._local_cumulative_training_time(), signalled, peaks)
            # A dummy batch's log still tells which keys there are to sum.
            logs, sums = self._aggregate_logging_outputs(logs or [log], *sums, ignore=not logs)
            sample_size, seconds, signalled = map(float, sums[:3])
            peaks = sums[3]
            self._cumulative_training_time = seconds / self.data_parallel_world_size
        self._was_signalled = signalled > 0
        self._memory.log(peaks)
        return logs, sample_size

    @property
    def _task_uses_ema(self) -> bool:
        return self.cfg.ema.store_ema and getattr(self.task, "uses_ema", False)

    def _backward_context(self, is_last: bool) -> AbstractContextManager[Any]:
        if is_last or not hasattr(self.model, "no_sync"):
            return contextlib.nullcontext()
        return self.model.no_sync()

    def _update(self, logs: list[_Log], sample_size: float) -> _Log:
        self.optimizer.all_reduce_grads(self.model)
        if utils.has_parameters(self.criterion):
            self.optimizer.all_reduce_grads(self.criterion)
        # The gradients are a mean over ranks of sums over tokens.
        self.optimizer.multiply_grads(self.data_parallel_world_size / (sample_size or 1.0))
        norm = self.clip_grad_norm(self.cfg.optimization.clip_norm)
        if not torch.isfinite(norm):
            raise TrainingError(
                f"The gradient of update {self.get_num_updates() + 1} is not finite. Lower the "
                "learning rate, lengthen the warm-up or set --clip-norm, and resume."
            )
        self._check_grad_norms(norm)
        try:
            self.task.optimizer_step(self.optimizer, self.model, self.get_num_updates())
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Memory ran out in the optimizer's step: {error}\nAdd ranks or --cpu-offload."
            ) from error

        self.set_num_updates(self.get_num_updates() + 1)
        if self.cfg.ema.store_ema:
            self.ema.step(self.get_model(), self.get_num_updates())
            metrics.log_scalar("ema_decay", self.ema.get_decay(), priority=10000, round=5, weight=0)
        if self.cuda:
            self._tend_gpu_memory()
        return self._reduce_and_log_stats(logs, sample_size, norm)

    def _reduce_and_log_stats(
        self, logging_outputs: list[_Log], sample_size: float, grad_norm: Any = None
    ) -> _Log:
        log = super()._reduce_and_log_stats(logging_outputs, sample_size, grad_norm)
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

    def _tend_gpu_memory(self) -> None:
        free = self.cuda_env.total_memory_in_GB - self._memory.note_gpu() / 2**30
        metrics.log_scalar("gb_free", free, priority=1500, round=1, weight=0)
        period = self.cfg.common.empty_cache_freq
        if period > 0 and (self.get_num_updates() - 1) % period == 0:
            torch.cuda.empty_cache()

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
        last, self._iterators[split] = self._iterators.get(split, iterator), iterator
        if last is not iterator and isinstance(last, EpochBatchIterator):
            if last.dataloader is not None:
                last.dataloader._iterator = None
            last._cur_epoch_itr = None
        return iterator

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.get_model())

    @property
    def group(self) -> Any:
        is_alone = self.data_parallel_world_size == 1
        return collectives.SingleProcess() if is_alone else self.data_parallel_process_group

    def consolidate_optimizer(self) -> None:
        """`state_dict` does that."""

    def state_dict(self) -> dict[str, Any]:
        return self.checkpoint_state(gather=True)

    def checkpoint_state(self, gather: bool) -> dict[str, Any]:
        """What the trainer puts into a checkpoint. Under FSDP, every rank must call it.

        Args:
            gather: whether rank 0 gets whole tensors, or each rank a `Slice` of a sharded one.
        """
        self._has_unsaved_validation = False
        return capture(self, gather)

    def _weights(self, gather: bool) -> dict[str, Any]:
        weights, masters = self.get_model().state_dict(), optimizer_state.masters(self)
        for name, entry in self.layout.entries.items():
            weights[name] = masters.get(entry.name, weights[entry.name])
        return weights

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        path = Path(filename)
        if not path.exists():
            return None
        return resume.restore(self, resume.read_together(path, self.group), path, *args, **kwargs)

    def upgraded(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Stored weights as this version of the model has them, pruned if its options say so."""
        self.get_model().upgrade_state_dict(weights)
        return prune_state_dict(weights, self.cfg.model)

    def weight_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.get_model().state_dict().items()}

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        self.get_model().load_state_dict(weights, strict=True)
        for name, master in optimizer_state.masters(self).items():
            master.copy_(weights[name])


def _is_out_of_memory(error: RuntimeError) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(
        phrase in text for phrase in ("out of memory", "can't allocate memory")
    )
