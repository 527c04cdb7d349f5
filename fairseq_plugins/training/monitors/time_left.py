"""`eta` in the training log: the seconds until the first of the run's limits is reached."""

import math
import time
from collections.abc import Callable, Sized
from typing import NamedTuple

from fairseq.logging import metrics

from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.trainer import Trainer


class Progress(NamedTuple):
    epoch: int
    updates: int
    updates_left: float  # until the run ends, or the epoch if the run has no limit; may be infinite
    seconds_left: float  # infinite if the run has no limit


Display = Callable[[Progress], None]


class TimeLeft(Callback):
    """It goes by the pace of this start alone, with its validations and saves."""

    def __init__(self, trainer: Trainer, display: Display | None = None) -> None:
        self._trainer, self._display = trainer, display
        limits = trainer.cfg.optimization
        self._max_update, self._max_epoch = limits.max_update or math.inf, limits.max_epoch
        self._max_seconds = limits.stop_time_hours * 3600
        self._steps = 0  # of this start, with the dropped updates
        self._since = time.monotonic()
        self._epoch, self._steps_in_epoch = 0, math.inf  # those that are left
        self._steps_in_later_epochs = math.inf

    def before_epoch(self) -> None:
        if not self._steps:
            self._since = time.monotonic()
            _forget_earlier_start()
        iterator = self._trainer.iterators.get("train")
        self._epoch = getattr(iterator, "epoch", 0)
        if isinstance(iterator, Sized) and (batches := _length(iterator)):
            done = iterator.iterations_in_epoch  # type: ignore[attr-defined]
            self._steps_in_epoch = self._steps_for(batches - done, self._epoch)
            if self._max_epoch:
                self._steps_in_later_epochs = self._steps_after(self._epoch, batches)

    def after_update(self) -> None:
        now, updates = time.monotonic(), self._trainer.get_num_updates()
        # The first step is slow, and counts only until there is a second.
        pace = (now - self._since) / max(1, self._steps)
        if not self._steps:
            self._since = now
        self._steps += 1
        self._steps_in_epoch = max(0, self._steps_in_epoch - 1)
        left = min(self._max_update - updates, self._steps_in_epoch + self._steps_in_later_epochs)
        if self._max_seconds > 0 and pace > 0:
            left = min(left, (self._max_seconds - self._trainer.cumulative_training_time()) / pace)
        if left < math.inf:
            seconds = (left := max(0, left)) * pace
            metrics.log_scalar("eta", seconds, weight=0, priority=805, round=0)
        else:
            left, seconds = self._steps_in_epoch, math.inf
        if self._display:
            self._display(Progress(self._epoch, updates, left, seconds))

    def _steps_for(self, batches: int, epoch: int) -> int:
        data = self._trainer.settings.data
        steps = batches / data.update_freq[min(epoch, len(data.update_freq)) - 1]
        return math.floor(steps) if data.skip_remainder_batch else math.ceil(steps)

    def _steps_after(self, epoch: int, batches: int) -> int:
        """If each later epoch has as many batches. Those beyond `update_freq` are all alike."""
        later = range(epoch + 1, self._max_epoch + 1)
        listed = len(self._trainer.settings.data.update_freq)
        alike = len(later[listed:]) * self._steps_for(batches, self._max_epoch)
        return alike + sum(self._steps_for(batches, each) for each in later[:listed])


def _forget_earlier_start() -> None:
    """Its meters come with the checkpoint, and this start may have no limit."""
    for meters in map(metrics.get_meters, ("train", "train_inner")):
        if meters and "eta" in meters:
            meters.load_state_dict([meter for meter in meters.state_dict() if meter[1] != "eta"])


def _length(iterator: Sized) -> int | None:
    try:
        return len(iterator)
    except NotImplementedError:  # fairseq's streaming iterator
        return None
