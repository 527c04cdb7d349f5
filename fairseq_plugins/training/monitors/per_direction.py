"""Each direction's loss and its share of the sentences, which the task has counted."""

from typing import Any

from fairseq_plugins.adapters.trainer_adapter import Log
from fairseq_plugins.training.callback import Callback


class PerDirection(Callback):
    """It is no part of `reduce_metrics`, whose meters are made for each step in quadratic time."""

    def __init__(self, task: Any) -> None:
        self._task = task

    def after_logging(self, logs: list[Log], is_training: bool) -> None:
        if directions := getattr(self._task, "direction_log", None):
            directions.log(logs, with_shares=is_training)
