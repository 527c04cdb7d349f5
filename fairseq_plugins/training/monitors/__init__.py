"""What a run reports beside its loss. Each monitor is a `Callback`, and is listed here."""

from collections.abc import Iterator

from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.monitors.best_metric import check_best_metric
from fairseq_plugins.training.monitors.eager_share import EagerShare
from fairseq_plugins.training.monitors.finetuning_gains import FinetuningGains
from fairseq_plugins.training.monitors.memory import MemoryPeaks
from fairseq_plugins.training.monitors.per_direction import PerDirection
from fairseq_plugins.training.monitors.scores import ValidationScores
from fairseq_plugins.training.monitors.time_left import Display, TimeLeft
from fairseq_plugins.training.monitors.utilization import Utilization
from fairseq_plugins.training.trainer import Trainer


def monitors_for(trainer: Trainer, display: Display | None = None) -> Iterator[Callback]:
    """Those that the run's settings and its task call for."""
    settings, task = trainer.settings, trainer.task
    yield Utilization(trainer)
    yield MemoryPeaks(trainer)
    if direction_log := getattr(task, "direction_log", None):
        yield PerDirection(trainer, direction_log)
        if settings.validation and settings.checkpoints.finetune_from_model:
            yield FinetuningGains(trainer, settings.validation)
    yield TimeLeft(trainer, display)
    if settings.sharding and settings.sharding.cuda_graph:
        yield EagerShare()
    if settings.validation:
        check_best_metric(settings.checkpoints, task, trainer.get_criterion())
        if isinstance(task, FsdpTranslationTask) and task.args.eval_bleu:
            yield ValidationScores(trainer, settings.validation)
