"""The update step."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.logging import metrics
from fairseq.optim import FairseqOptimizer
from omegaconf import DictConfig

from fairseq_plugins.adapters.iterator_adapter import end_workers
from fairseq_plugins.adapters.optimizer_adapter import forget_applied_factor
from fairseq_plugins.adapters.trainer_adapter import Log, TrainerAdapter
from fairseq_plugins.checkpoints.contents import DirectionScores
from fairseq_plugins.config.nodes import config_with, set_options
from fairseq_plugins.config.settings import RunSettings
from fairseq_plugins.models.layer_drop import KeyedLayerDrop
from fairseq_plugins.training import heartbeat, uploading
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.ema import Ema
from fairseq_plugins.training.logged_values import loss_in, read_tensors, takes_numbers
from fairseq_plugins.training.strategy import Strategy
from fairseq_plugins.training.stream_serving import open_stream
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.errors import NotGatheredError, OptionError, TrainingError
from fsdp_mt.randomness import random_state, seed_micro_batch, set_random_state

logger = logging.getLogger(__name__)


class DivergenceError(TrainingError):
    """A run whose weights, loss or gradient have left the range of its numbers."""


class _Sums(NamedTuple):
    """What one rank's micro-batches of an update have given, besides their gradients."""

    logs: list[Log]
    are_dummies: bool
    sample_size: Any


class Trainer(TrainerAdapter):
    """fairseq's trainer with a step that counts every real batch, and seldom waits.

    Its strategy decides how the ranks share the model. All else hangs on it as callbacks.
    """

    def __init__(
        self,
        cfg: DictConfig,
        task: Any,
        model: Any,
        criterion: Any,
        quantizer: Any,
        settings: RunSettings,
        strategy: Strategy,
    ) -> None:
        self.settings, self.strategy = settings, strategy
        self.callbacks: list[Callback] = []
        self.iterators: dict[str, Any] = {}  # the latest of each split
        self.start_scores: dict[str, DirectionScores] = {}  # before finetuning, by subset
        set_options(cfg, strategy.required_options())
        if settings.step.heartbeat_timeout:  # or else fairseq would wrap the model for it
            set_options(cfg, {"distributed_training.heartbeat_timeout": -1})
        for_fairseq = config_with(cfg, strategy.hidden_options())
        super().__init__(for_fairseq, task, model, criterion, quantizer)
        self.cfg = cfg  # no copy: fairseq's loop must see a validation subset that is renamed here
        self._step = settings.step
        self._layer_drops = [m for m in model.modules() if isinstance(m, KeyedLayerDrop)]
        self._packer = uploading.Packer.for_run(
            getattr(model, "unwrapped_module", model), criterion, self.device, self._step.rows
        )
        self._logs_numbers = takes_numbers(task, criterion)
        strategy.attach(self)
        self.gpus = strategy.gpus()

    @metrics.aggregate("train")
    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Log | None:
        """One update from these micro-batches. Returns its log, or None if it was dropped."""
        for callback in self.callbacks:
            callback.before_update()
        for index, layers in enumerate(self._layer_drops):
            layers.key = (self._step.seed, self.get_num_updates(), index)
        self.model.train()
        self.criterion.train()
        self.zero_grad()
        metrics.log_start_time("train_wall", priority=800, round=0)
        try:
            with self._running_the_task(), self.strategy.update_context():
                sums = self._accumulate(samples)
            with heartbeat.within(self._step.heartbeat_timeout):
                log = self._update(sums)
        except OverflowError as error:
            logger.info("Gradients overflowed in fp16, so the update is dropped; %s", error)
            log = None
        except FloatingPointError as error:
            if "Minimum loss scale" not in str(error):
                raise
            raise DivergenceError(
                f"The gradient of update {self.get_num_updates() + 1} is not finite in fp16, even "
                "at --min-loss-scale."
            ) from error
        except RuntimeError as error:
            if raise_oom or not _is_out_of_memory(error):
                raise
            self._survive_out_of_memory(error)
            log = None
        if self._step.dtype == torch.float16:
            scale = self.optimizer.scaler.loss_scale
            metrics.log_scalar("loss_scale", scale, priority=700, round=4, weight=0)
        metrics.log_stop_time("train_wall")
        for callback in self.callbacks:
            callback.after_update()
        return log

    @contextlib.contextmanager
    def _running_the_task(self) -> Iterator[None]:
        """Only running a task or a criterion tells whether it calls the model's parts."""
        try:
            yield
        except NotGatheredError as error:
            task, criterion = (type(each).__name__ for each in (self.task, self.get_criterion()))
            raise OptionError(
                f"{task} or {criterion} uses a part of the model, but --ddp-backend fully_sharded "
                "gathers the weights only for a call of the whole. Use --ddp-backend legacy_ddp, "
                "or move that code into the model's forward method."
            ) from error

    def _accumulate(self, samples: list[Any]) -> _Sums:
        """Sum the gradients of the micro-batches.

        A rank that has run out of data computes on a dummy batch, which counts for nothing.
        """
        logs: list[Log] = []
        sample_size = 0
        for index, given in enumerate(samples):
            self._seed(index)
            sample, batch, is_dummy = self._upload(given)
            with (
                heartbeat.within(self._step.heartbeat_timeout),
                self.strategy.backward_context(is_last=index + 1 == len(samples)),
            ):
                size, log = self.strategy.micro_batch(sample, batch, is_dummy)
            # fairseq sums tensors and numbers apart, so every rank must have the same kind.
            sample_size += size * (not is_dummy)
            if not is_dummy:
                logs.append(log)
                for callback in self.callbacks:
                    callback.after_micro_batch(given, batch)
        # A dummy batch's log still tells which keys there are to sum.
        return _Sums(logs or [log], not logs, sample_size)

    def _seed(self, index: int) -> None:
        """By the micro-batch's place in the update, which is the same on any number of ranks."""
        place = index * self.data_parallel_world_size + self.data_parallel_rank
        seed_micro_batch((self._step.seed, self.get_num_updates(), place), self.gpus)

    def _upload(self, sample: Any) -> tuple[Any, PackedBatch | None, bool]:
        """The sample on the device, its packed form, and whether it is a dummy."""
        is_dummy = sample is None or len(sample) == 0
        if is_dummy:
            sample = self.dummy_batch
        if isinstance(sample, str):
            raise TrainingError(
                "A rank has no batch, as there are fewer batches than ranks. Use smaller ones."
            )
        if isinstance(self.dummy_batch, str):
            super().reset_dummy_batch(sample)
        sample = self._packer(sample) if self._packer else sample
        if self._step.casts_on_host:
            sample = self.cast_sample(sample)
        return *uploading.upload(sample, self.device, self._step.dtype), is_dummy

    def _update(self, sums: _Sums) -> Log:
        self.strategy.reduce_gradients()
        logs, sample_size = self._share(sums)
        # The gradients are a mean over ranks of sums over tokens.
        self.optimizer.multiply_grads(self.data_parallel_world_size / (sample_size or 1.0))
        norm = self.strategy.clip(self._step.clip_norm)
        if not math.isfinite(norm):
            raise DivergenceError(
                f"The gradient of update {self.get_num_updates() + 1} is not finite."
            )
        self._step_optimizer()
        self.set_num_updates(self.get_num_updates() + 1)
        if self.settings.ema:
            self.ema.step(self.get_model(), self.get_num_updates())
            metrics.log_scalar("ema_decay", self.ema.get_decay(), priority=10000, round=5, weight=0)
        period = self._step.empty_cache_period
        if self.cuda and period > 0 and (self.get_num_updates() - 1) % period == 0:
            torch.cuda.empty_cache()
        metrics.log_speed("ups", 1.0, priority=100, round=2)
        metrics.log_scalar("gnorm", norm, priority=400, round=3)
        if (limit := self._step.clip_norm) > 0:
            metrics.log_scalar("clip", 100.0 * (norm > limit), priority=500, round=1)
        return self._log(logs, sample_size, is_training=True)

    def _share(self, own: _Sums) -> tuple[list[Log], float]:
        """All ranks' logs and sample size. The callbacks' numbers travel with them."""
        ranks = self.data_parallel_world_size
        parts = [[self.own_training_time()], *(each.numbers_to_sum() for each in self.callbacks)]
        numbers = np.array([number for part in parts for number in part], dtype=np.float64)
        logs, sums = own.logs, (own.sample_size, numbers)
        if ranks > 1:
            logs, sums = self.sum_over_ranks(
                logs, own.sample_size, torch.from_numpy(numbers), are_dummies=own.are_dummies
            )
        if self._logs_numbers:
            logs, (sample_size, numbers) = read_tensors([logs, sums], self.device)
        else:
            sample_size, numbers = read_tensors(sums, self.device)
        time, *received = np.split(numbers, np.cumsum([len(part) for part in parts])[:-1])
        if ranks > 1:
            self.set_training_time(time.item() / ranks)
        for callback, part in zip(self.callbacks, received, strict=True):
            callback.receive_sums(part)
        return logs, float(sample_size)

    def _step_optimizer(self) -> None:
        try:
            self.task.optimizer_step(self.optimizer, self.model, self.get_num_updates())
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Memory ran out in the optimizer's step: {error}\nAdd ranks or --cpu-offload."
            ) from error
        self.strategy.after_step()

    def _log(self, logs: list[Log], sample_size: float, is_training: bool) -> Log:
        log = self.log_metrics(logs, sample_size)
        for callback in self.callbacks:
            callback.after_logging(logs, is_training)
        return log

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
        forget_applied_factor(self.optimizer)
        self.strategy.drop_gradients()

    # Validation, whose step is fairseq's.

    def begin_valid_epoch(self, epoch: int) -> None:
        with self._running_the_task():
            super().begin_valid_epoch(epoch)

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        for callback in self.callbacks:
            callback.before_validation_batch()
        with self._running_the_task(), heartbeat.within(self._step.heartbeat_timeout):
            return super().valid_step(sample, raise_oom or not self.strategy.can_retry_alone)

    @torch.no_grad()
    def trial_loss(self) -> float:
        """The loss of one training batch, which leaves no trace. Every rank must call it."""
        state = random_state(self.device)
        self.model.eval()
        self.criterion.eval()
        extras = {"ema_model": self.ema.get_model()} if self.task_uses_ema else {}
        sample = self._upload(None)[0]
        with self._running_the_task():
            log = self.task.valid_step(sample, self.model, self.criterion, **extras)[2]
        set_random_state(state, self.device)
        return loss_in([log])

    def prepare_validation_sample(self, sample: Any) -> tuple[Any, bool]:
        sample, _, is_dummy = self._upload(sample)
        return sample, is_dummy

    def log_validation_batch(self, logs: list[Log], sample_size: float) -> Log:
        return self._log(logs, sample_size, is_training=False)

    # The data.

    def begin_epoch(self, epoch: int) -> None:
        for callback in self.callbacks:
            callback.before_epoch()
        with self._running_the_task():
            super().begin_epoch(epoch)

    def get_train_iterator(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        for callback in self.callbacks:
            callback.before_loading_epoch()
        if not getattr(self.task, "streams", False):
            iterator = super().get_train_iterator(epoch, *args, **kwargs)
        elif (iterator := self.iterators.get("train")) is None or iterator.next_epoch_idx != epoch:
            iterator = open_stream(self, self.settings, epoch)
        return self._replace_iterator("train", iterator)

    def get_valid_iterator(self, subset: str, *args: Any, **kwargs: Any) -> Any:
        for callback in self.callbacks:
            callback.before_validation(subset)
        return self._replace_iterator(subset, super().get_valid_iterator(subset, *args, **kwargs))

    def _replace_iterator(self, split: str, iterator: Any) -> Any:
        uploading.pack_while_collating(iterator, self._packer)
        last, self.iterators[split] = self.iterators.get(split, iterator), iterator
        if last is not iterator:
            end_workers(last)
        return iterator

    def reset_dummy_batch(self, batch: Any) -> None:
        if self._packer and batch != "DUMMY":
            batch = self._packer(batch)
        super().reset_dummy_batch(batch)

    # The parts that fairseq builds on first use.

    @property
    def use_distributed_wrapper(self) -> bool:
        """fairseq leaves a model where it is if it expects to wrap it."""
        return self.strategy.places_model or super().use_distributed_wrapper

    @property
    def model(self) -> Any:
        return self.get_model() if self.strategy.places_model else super().model

    def own_optimizer(self) -> FairseqOptimizer | None:
        return self.strategy.build_optimizer()

    def own_ema(self) -> Ema | None:
        """A task that runs the average as a model needs fairseq's."""
        if self.settings.ema is None or self.task_uses_ema:
            return None
        return Ema(self.get_model(), self.settings.ema, self.settings.launch.trusts_checkpoints)


def _is_out_of_memory(error: RuntimeError) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(
        phrase in text for phrase in ("out of memory", "can't allocate memory")
    )
