"""Each direction's and each corpus's loss and share of the sentences, which the task has counted.

With many directions, the log has a summary of them, and a file in the save directory has them all.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq.logging import meters, metrics

from fairseq_plugins.adapters.trainer_adapter import Log
from fairseq_plugins.data.streaming.mix_report import MANY
from fairseq_plugins.tasks.directions import DirectionLog
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.stream_serving import file_of_run
from fairseq_plugins.training.trainer import Trainer

# fairseq shows no meter whose key starts so. Each of these holds a row for each direction.
HIDDEN = "_directions_"
_SUMS = f"{HIDDEN}sums"
_SUMMARY: dict[str, Any] = {"min": np.min, "median": np.median, "max": np.max}


def shown_directions(trainer: Trainer) -> list[str] | None:
    """None for all. Of many, it is only one that picks the best checkpoint."""
    names, best = trainer.task.directions, trainer.settings.checkpoints.best_checkpoint_metric
    return [n for n in names if n == best.partition("_")[2]] if len(names) > MANY else None


class PerDirection(Callback):
    """It is no part of `reduce_metrics`, whose meters are made for each step in quadratic time."""

    def __init__(self, trainer: Trainer, log: DirectionLog) -> None:
        self._trainer, self._log = trainer, log
        self._shown, self._subset = shown_directions(trainer), ""
        self._interval = trainer.cfg.common.log_interval
        self._path = None
        if self._shown is not None and trainer.data_parallel_rank == 0:
            self._path = file_of_run(trainer.settings, "directions", "jsonl")
            earlier = getattr(trainer.task, "post_validate", None)
            trainer.task.post_validate = functools.partial(self._after_validation, earlier)

    def before_epoch(self) -> None:
        """A checkpoint brings the sums of its own run, which may have had other directions."""
        for name in ("default", "train", "train_inner"):
            sums = metrics.get_meter(name, _SUMS)
            if sums and np.shape(sums.sum) != (len(self._log.rows.directions), 3):
                sums.reset()

    def before_validation(self, subset: str) -> None:
        self._subset = subset

    def after_logging(self, logs: list[Log], is_training: bool) -> None:
        sums = self._log.log(logs, with_shares=is_training, shown=self._shown)
        if sums is None or self._shown is None:
            return
        metrics.log_scalar_sum(_SUMS, torch.tensor(sums))
        for name, reduce in _SUMMARY.items() if self._log.has_losses else ():
            summary = functools.partial(_summary, reduce)
            metrics.log_derived(f"direction_loss_{name}", summary, priority=2100)
        is_due = is_training and self._trainer.get_num_updates() % self._interval == 0
        if is_due and (latest := metrics.get_meters("train_inner")):
            self._write("train_inner", latest)

    def _after_validation(
        self, earlier: Callable[..., None] | None, model: Any, stats: Any, found: meters.MetersDict
    ) -> None:
        self._write(self._subset, found)
        if earlier:
            earlier(model, stats, found)

    def _write(self, tag: str, found: meters.MetersDict) -> None:
        if not self._path or _SUMS not in found:
            return
        sums = found[_SUMS].sum.numpy()
        columns = {"share": sums[:, 0] / sums[:, 0].sum()} if tag == "train_inner" else {}
        columns |= hidden_columns(found)
        if not self._log.has_losses:
            del columns["loss"]
        line = {"tag": tag, "num_updates": self._trainer.get_num_updates()} | {
            name: {
                direction: float(f"{value:.5g}")
                for direction, value in zip(self._log.rows.directions, column, strict=True)
                if math.isfinite(value)
            }
            for name, column in columns.items()
        }
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)


def hidden_columns(found: meters.MetersDict) -> dict[str, np.ndarray]:
    """Each direction's loss and scores, in a run that has too many to log them."""
    hidden = {key: found[key].sum.numpy() for key in found if key.startswith(HIDDEN)}
    columns = {"loss": _losses(hidden.pop(_SUMS))} if _SUMS in hidden else {}
    return columns | {key.removeprefix(HIDDEN): column for key, column in hidden.items()}


def _losses(sums: np.ndarray) -> np.ndarray:
    """In bits, and NaN for a direction without tokens."""
    return sums[:, 2] / np.where(sums[:, 1], sums[:, 1], np.nan) / math.log(2)


def _summary(reduce: Callable[[np.ndarray], Any], found: meters.MetersDict) -> float | None:
    if not torch.is_tensor(sums := found[_SUMS].sum):
        return None
    losses = _losses(sums.numpy())
    return round(float(reduce(losses[sums[:, 1] > 0])), 3)
