"""Checks `--best-checkpoint-metric`, which fairseq first looks up after a whole validation."""

from typing import Any

from fairseq.tasks.translation import TranslationTask

from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.tasks.directions import reports_losses
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training.monitors.scores import METRICS
from fsdp_mt.errors import OptionError, suggest


def check_best_metric(settings: CheckpointSettings, task: Any, criterion: Any) -> None:
    """Tasks and criterions from elsewhere may log anything, so their names are taken on trust."""
    name = settings.best_checkpoint_metric
    if type(task) is FsdpTranslationTask:
        is_scored, losses = task.args.eval_bleu, [f"loss_{pair}" for pair in task.lang_pairs]
        losses += [f"loss_corpus_{corpus}" for corpus in task.log_rows.corpora]
        scores = [*METRICS, *(f"{metric}_{pair}" for metric in METRICS for pair in task.lang_pairs)]
    elif type(task) is TranslationTask:
        is_scored, losses, scores = task.cfg.eval_bleu, [], ["bleu"]
    else:
        return

    if name in scores:
        if not is_scored:
            raise OptionError(
                f"--best-checkpoint-metric {name} needs --eval-bleu (task.eval_bleu=true)."
            )
        if not settings.maximize_best_checkpoint_metric:
            raise OptionError(
                f"--best-checkpoint-metric {name} would keep the worst checkpoint, as a higher "
                "score is better. Add --maximize-best-checkpoint-metric "
                "(checkpoint.maximize_best_checkpoint_metric=true)."
            )
    elif reports_losses(criterion):
        known = ["loss", "nll_loss", "ppl", *losses, *scores]
        if getattr(criterion, "report_accuracy", False):
            known += ["accuracy", "n_correct", "total"]
        if name not in (*known, "num_updates", "wps", "wpb", "bsz"):
            raise OptionError(
                f"--best-checkpoint-metric {name} is not in the validation log."
                f"{suggest(name.lower(), known)} Choose one of {', '.join(known)}."
            )
