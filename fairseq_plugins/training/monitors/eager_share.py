"""`eager` in the training log: the share of micro-batches that `--cuda-graph` didn't replay."""

from fairseq.logging import metrics

from fairseq_plugins.adapters.trainer_adapter import Log
from fairseq_plugins.training.callback import Callback


class EagerShare(Callback):
    def after_logging(self, logs: list[Log], is_training: bool) -> None:
        if count := sum(float(log.get("micro_batches", 0)) for log in logs):
            eager = sum(float(log["eager"]) for log in logs)
            metrics.log_scalar("eager", eager / count, count, priority=196, round=3)
