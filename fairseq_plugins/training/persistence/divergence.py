"""Tells a diverged state from one that is worth saving, and says how to go on after one."""

import math
from pathlib import Path

import torch
from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule

from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.training.persistence import loop_records
from fairseq_plugins.training.persistence.start import age_of
from fairseq_plugins.training.trainer import DivergenceError, Trainer
from fsdp_mt.distributed import collectives

# No sound model comes near it. Beyond it, a loss may be finite while its gradient is not.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max


def refuse_diverged(trainer: Trainer, validation_loss: float | None) -> None:
    """Raise on all ranks if the state has diverged on any.

    Args:
        validation_loss: that of the present weights, if they have been validated.
    """
    symptoms = [_of_weights(trainer), _of_loss(trainer, validation_loss)]
    own = next(filter(None, symptoms), None)
    if symptom := next(filter(None, collectives.all_gather_objects(own, trainer.group)), None):
        updates = trainer.get_num_updates()
        raise with_advice(f"After update {updates}, {symptom}, so nothing was saved.", trainer)


def _of_weights(trainer: Trainer) -> str | None:
    weights = [each.detach() for each in trainer.optimizer.params if each.numel()]
    extremes = (float(value) for each in weights for value in torch.aminmax(each))
    if all(abs(value) <= _LARGEST_WEIGHT for value in extremes):
        return None
    return f"a weight is not finite or is beyond {_LARGEST_WEIGHT:,.0f}"


def _of_loss(trainer: Trainer, validation_loss: float | None) -> str | None:
    if validation_loss is not None:
        if math.isfinite(validation_loss):
            return None
        # If no score has ever been finite, the fault may lie in the validation set.
        if (best := loop_records.best_score()) is not None and math.isfinite(best):
            return "the validation loss is not finite"
    return None if math.isfinite(trainer.trial_loss()) else "the training loss is not finite"


def with_advice(symptom: str, trainer: Trainer) -> DivergenceError:
    """The error that ends a diverged run. No save may be under way."""
    settings = trainer.settings.checkpoints
    folder = SaveDir(settings)
    trust, updates = trainer.settings.launch.trusts_checkpoints, trainer.get_num_updates()
    ages = {path: age_of(path, trust) for path in folder.checkpoints()}
    # One that holds the present weights would fail in the same way, at any learning rate.
    good = [path for path, (time, count) in ages.items() if time < math.inf and count != updates]
    remedy = "Lower the learning rate, lengthen the warm-up or set --clip-norm"
    if not good:
        where = " with another --save-dir" if ages else ""
        return DivergenceError(
            f"Training has diverged. {symptom}\n{folder.path} has no earlier checkpoint. "
            f"{remedy}, and start again{where}."
        )
    newest = max(good, key=lambda path: (ages[path], path == folder.last))
    advice = f"{remedy}, and run the command again{_option_to_resume(newest, settings)}."
    if isinstance(trainer.lr_scheduler, ReduceLROnPlateauLRSchedule):
        advice += (
            " reduce_lr_on_plateau resumes with the stored rate, so give the new one as "
            "--optimizer-overrides \"{'lr': RATE}\"."
        )
    return DivergenceError(
        f"Training has diverged. {symptom}\nThe last good checkpoint is {newest}, from update "
        f"{ages[newest][1]}. {advice}"
    )


def _option_to_resume(path: Path, settings: CheckpointSettings) -> str:
    folder = SaveDir(settings)
    if path == folder.last and not folder.named_source():
        return ""
    named = path.with_stem(path.stem.removesuffix(folder.suffix))  # the option adds the suffix
    instead = ", in place of --finetune-from-model" if settings.finetune_from_model else ""
    return f" with --restore-file {named} (checkpoint.restore_file in a recipe){instead}"
