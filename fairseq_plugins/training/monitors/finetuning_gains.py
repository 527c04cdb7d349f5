"""A finetuned model's scores in each direction before the first update, and their change since."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fairseq.logging import meters
from tabulate import tabulate

from fairseq_plugins.checkpoints.contents import DirectionScores
from fairseq_plugins.config.settings import ValidationSettings
from fairseq_plugins.data.streaming.mix_report import MANY
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.monitors.per_direction import hidden_columns, shown_directions
from fairseq_plugins.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TITLES = {"loss": "loss", "bleu": "BLEU", "chrf": "chrF"}
_DIGITS = {"loss": 3, "bleu": 2, "chrf": 2}


class FinetuningGains(Callback):
    """The first validation counts for neither the best checkpoint nor patience.

    Its scores are the trainer's `start_scores`, and so go into every checkpoint.
    """

    def __init__(self, trainer: Trainer, settings: ValidationSettings) -> None:
        self._trainer, self._subsets = trainer, list(settings.subsets)
        self._subset, self._update = "", 0  # of the latest validation
        self._latest: dict[str, DirectionScores] = {}  # by subset
        earlier = getattr(trainer.task, "post_validate", None)
        trainer.task.post_validate = functools.partial(self._after_validation, earlier)

    def before_epoch(self) -> None:
        trainer = self._trainer
        if trainer.get_num_updates() or trainer.start_scores:
            return
        from fairseq_cli.train import validate  # importing it sets up a log

        validate(trainer.cfg, trainer, trainer.task, trainer.iterators["train"], self._subsets)
        trainer.start_scores, self._latest = self._latest, {}
        for subset, scores in trainer.start_scores.items():
            if rows := [[name, *_cells(own)] for name, own in scores.items()]:
                titles = [_TITLES[metric] for metric in next(iter(scores.values()))]
                logger.info("Before finetuning, on %s:\n%s", subset, _table(rows, titles))

    def before_validation(self, subset: str) -> None:
        self._subset, self._update = subset, self._trainer.get_num_updates()

    def _after_validation(
        self, earlier: Callable[..., None] | None, model: Any, stats: Any, found: meters.MetersDict
    ) -> None:
        names = self._trainer.task.directions
        columns: dict[str, Any] = hidden_columns(found)
        if shown_directions(self._trainer) is None:
            columns = {metric: [stats.get(f"{metric}_{x}") for x in names] for metric in _TITLES}
        elif not self._trainer.task.direction_log.has_losses:
            columns.pop("loss", None)
        scores: DirectionScores = {}
        for metric in filter(columns.__contains__, _TITLES):
            for name, value in zip(names, columns[metric], strict=True):
                if value is not None and math.isfinite(value):
                    scores.setdefault(name, {})[metric] = float(value)
        self._latest[self._subset] = scores
        if earlier:
            earlier(model, stats, found)

    def after_training(self) -> None:
        for subset, scores in self._latest.items():
            start = self._trainer.start_scores.get(subset, {})
            names = [name for name in scores if name in start]
            metrics = [m for m in _TITLES if all(m in scores[x] and m in start[x] for x in names)]
            if not (names and metrics):
                continue
            if len(names) > MANY:  # those that have gained the least come first
                sign, metric = (1 if metrics[0] == "loss" else -1), metrics[0]
                names.sort(key=lambda name: sign * (start[name][metric] - scores[name][metric]))
            rows = [[name, *_changes(start[name], scores[name], metrics)] for name in names]
            titles = [x for m in metrics for x in (f"{_TITLES[m]} before", "now", "change")]
            logger.info(
                "The change from finetuning, on %s after %d updates:\n%s",
                *(subset, self._update, _table(rows, titles)),
            )


def _cells(scores: Mapping[str, float]) -> Iterator[str]:
    return (f"{value:.{_DIGITS[metric]}f}" for metric, value in scores.items())


def _changes(
    start: Mapping[str, float], now: Mapping[str, float], metrics: list[str]
) -> Iterator[str]:
    for metric in metrics:
        digits, before, after = _DIGITS[metric], start[metric], now[metric]
        yield from (f"{before:.{digits}f}", f"{after:.{digits}f}", f"{after - before:+.{digits}f}")


def _table(rows: list[list[str]], titles: list[str]) -> str:
    table = tabulate(
        rows[:MANY],
        ["direction", *titles],
        "plain",
        colalign=["left", *["right"] * len(titles)],
        disable_numparse=True,
    )
    more = len(rows) - MANY
    return f"{table}\nand {more:,} more, in the run's directions.jsonl" if more > 0 else table
