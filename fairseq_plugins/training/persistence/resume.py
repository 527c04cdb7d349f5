"""Restores a trainer from a checkpoint. Each rank reads from the files only what it keeps."""

import logging
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.checkpoint_utils import prune_state_dict
from fairseq.logging import meters, metrics

from fairseq_plugins.checkpoints.contents import Checkpoint, Weights
from fairseq_plugins.checkpoints.differences import differences
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.checkpoints.stock_state import without_copies
from fairseq_plugins.finetuning.growth import grown, takes_up_additions
from fairseq_plugins.finetuning.language_tokens import warn_of_moved_ids
from fairseq_plugins.training.persistence import optimizer_state
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.sharding.shard_layout import misfits

logger = logging.getLogger(__name__)

_NOT_SHARED = (
    ", unlike rank 0. Every rank reads its own part of a checkpoint, so keep it in a folder that "
    "all machines share, under one path."
)
_FOR_A_NEW_RUN = ". --finetune-from-model takes the options from it if no architecture is named."


def read_together(path: Path, trainer: Trainer) -> Checkpoint:
    """Open a checkpoint on every rank. They share the checking, and so must share the verdict."""
    group, trust = trainer.group, trainer.settings.launch.trusts_checkpoints
    checkpoint, problem = Checkpoint(path, {}), None
    try:
        checkpoint = open_checkpoint(path, (group.rank(), group.size()), trust)
    except CheckpointError as error:
        problem = error
    # The last two tell two saves apart, and are the same in copies of one.
    own = (problem, path.exists(), (checkpoint.saved_at, checkpoint.num_updates))
    problems, are_seen, saves = zip(*collectives.all_gather_objects(own, group), strict=True)
    if are_seen[0] and not all(are_seen):
        raise CheckpointError(f"Rank {are_seen.index(False)} can't see {path}{_NOT_SHARED}")
    if any(problems):
        raise max(filter(None, problems), key=lambda e: isinstance(e, DamagedCheckpointError))
    if others := [rank for rank, save in enumerate(saves) if save != saves[0]]:
        raise CheckpointError(f"Rank {others[0]} sees another {path}{_NOT_SHARED}")
    return checkpoint


def restore(
    trainer: Trainer,
    checkpoint: Checkpoint,
    reset_optimizer: bool = False,
    reset_lr_scheduler: bool = False,
    optimizer_overrides: dict[str, Any] | None = None,
    reset_meters: bool = False,
) -> None:
    """Restore all but the position in the data. The flags are fairseq's."""
    path = checkpoint.path
    if not checkpoint.can_resume:
        raise CheckpointError(
            f"{path} holds only weights. Give it to --finetune-from-model, with a --save-dir that "
            "it is not in."
        )
    restore_weights(trainer, checkpoint, is_new_run=reset_optimizer)
    position, saved = checkpoint.position, checkpoint.optimizer_state
    is_mid_epoch = position.get("iterations_in_epoch", 0) > 0

    if saved is None and not reset_optimizer:
        logger.warning("%s has no optimizer state, so updates are counted from 0 again.", path)
    elif saved is not None and not reset_optimizer:
        try:
            optimizer_state.restore(
                trainer, checkpoint, saved, reset_lr_scheduler, optimizer_overrides
            )
        except CheckpointError as error:
            raise CheckpointError(
                f"Can't resume from {path}. {error} Add --reset-optimizer to go on from its "
                "weights alone."
            ) from error
        if not (is_mid_epoch or reset_lr_scheduler):
            # The loop saves before it tells the scheduler how the epoch went.
            trainer.lr_step(position["epoch"] - 1, checkpoint.last_score)

    trainer.start_scores = {} if reset_optimizer else checkpoint.start_scores
    trainer.restart_clock(checkpoint.training_time)
    trainer.lr_step(position["epoch"])
    if checkpoint.meters is not None and is_mid_epoch and not reset_meters:
        metrics.load_state_dict(checkpoint.meters)
        for meter in metrics.get_meters("default").values():
            if isinstance(meter, meters.TimeMeter):
                meter.reset()
    updates = trainer.get_num_updates()
    logger.info("Loaded checkpoint %s (epoch %d @ %d updates)", path, position["epoch"], updates)


def restore_weights(trainer: Trainer, checkpoint: Checkpoint, is_new_run: bool) -> None:
    """Restore the task, the model, the criterion and the average, or list what doesn't fit."""
    if is_new_run:
        warn_of_moved_ids(checkpoint, trainer.task)
    if is_new_run or _takes_up_additions(trainer, checkpoint):
        checkpoint = grown(checkpoint, trainer.task.state_dict())
    model_node, task_node = trainer.cfg.model, trainer.cfg.task
    problems = differences(checkpoint, model_node, task_node, trainer.task, is_new_run)
    weights = _as_in_the_model(trainer, checkpoint.weights)
    trainer.get_model().upgrade_state_dict(weights)
    weights = prune_state_dict(weights, model_node)
    problems += misfits(weights, trainer.strategy.weight_shapes())
    if problems:
        raise CheckpointError(
            f"Can't resume from {checkpoint.path}, which is for another model:\n"
            + "".join(f"  {problem}\n" for problem in problems)
            + "Restore the options and data that it was trained with"
            + (_FOR_A_NEW_RUN if is_new_run else ", or choose another --save-dir.")
        )

    trainer.optimizer_history = checkpoint.history
    trainer.task.load_state_dict(checkpoint.task_state)
    if checkpoint.history:
        trainer.get_model().set_num_updates(checkpoint.num_updates or 0)
    trainer.strategy.load_weights(weights)
    if utils.has_parameters(trainer.get_criterion()):
        trainer.get_criterion().load_state_dict(checkpoint.criterion_state)
    ema = trainer.settings.ema
    # A seed gives way only to the average of the run that is resumed.
    if ema and not (ema.ema_seed_model and (is_new_run or checkpoint.average is None)):
        if checkpoint.average is None:
            logger.warning("The checkpoint has no EMA, so the average starts from its weights.")
        average = _as_in_the_model(trainer, checkpoint.average or {})
        average = {name: average.get(name, tensor) for name, tensor in weights.items()}
        trainer.ema.restore(average, ema.ema_fp32)


def _takes_up_additions(trainer: Trainer, checkpoint: Checkpoint) -> bool:
    """Only the stream can go on through data that has grown."""
    streams = getattr(trainer.task, "streams", False)
    return streams and takes_up_additions(checkpoint, trainer.task.state_dict())


def _as_in_the_model(trainer: Trainer, stored: Weights) -> Weights:
    """Without stock fairseq's unused copies, and with a tied weight under each of its names."""
    weights = without_copies(stored)
    for name, entry in trainer.layout.entries.items():
        if entry.name in weights:
            weights.setdefault(name, weights[entry.name])
    return weights
