"""A finetuned model's scores in each direction before the first update, and their change since."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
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
_CORPUS = "corpus "  # how the name of a row starts that is no direction's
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
            if metrics := _metrics(scores):
                rows = {name: [_cell(own, x) for x in metrics] for name, own in scores.items()}
                titles = [_TITLES[metric] for metric in metrics]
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
        # Two corpora may have the same direction, as a general and a special one do.
        corpora = self._trainer.task.log_rows.corpora
        for name in corpora if corpora[1:] else ():
            if (loss := stats.get(f"loss_corpus_{name}")) is not None:
                scores[f"{_CORPUS}{name}"] = {"loss": float(loss)}
        self._latest[self._subset] = scores
        if earlier:
            earlier(model, stats, found)

    def after_training(self) -> None:
        if self._trainer.start_scores and not self._latest:
            logger.info("The run hasn't validated since its start, so it has no change to show.")
        for subset, scores in self._latest.items():
            start = self._trainer.start_scores.get(subset, {})
            changes = {
                name: {x: now - start[name][x] for x, now in own.items() if x in start[name]}
                for name, own in scores.items()
                if name in start
            }
            if not (metrics := _metrics(changes)):
                continue
            names = list(changes)
            if len(names) > MANY:  # those that have gained the least come first
                sign = -1 if metrics[0] == "loss" else 1
                names.sort(key=lambda name: sign * changes[name].get(metrics[0], 0))
            stages = ((start, ""), (scores, ""), (changes, "+"))
            rows = {
                name: [_cell(each[name], x, mark) for x in metrics for each, mark in stages]
                for name in names
            }
            titles = [title for x in metrics for title in (f"{_TITLES[x]} before", "now", "change")]
            logger.info(
                "The change from finetuning, on %s after %d updates:\n%s",
                *(subset, self._update, _table(rows, titles)),
            )


def _metrics(scores: DirectionScores) -> list[str]:
    return [metric for metric in _TITLES if any(metric in own for own in scores.values())]


def _cell(scores: Mapping[str, float], metric: str, sign: str = "") -> str:
    return f"{scores[metric]:{sign}.{_DIGITS[metric]}f}" if metric in scores else ""


def _table(rows: Mapping[str, list[str]], titles: list[str]) -> str:
    corpora = [name for name in rows if name.startswith(_CORPUS)]
    directions = [name for name in rows if not name.startswith(_CORPUS)]
    table = tabulate(
        [[name, *rows[name]] for name in (*directions[:MANY], *corpora)],
        ["direction", *titles],
        "plain",
        colalign=["left", *["right"] * len(titles)],
        disable_numparse=True,
    )
    more = len(directions) - MANY
    return f"{table}\nand {more:,} more, in the run's directions.jsonl" if more > 0 else table
