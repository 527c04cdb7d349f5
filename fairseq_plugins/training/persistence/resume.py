"""Restores a trainer from a checkpoint. Each rank reads from the files only what it keeps."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq import utils
from fairseq.logging import meters, metrics

from fairseq_plugins.checkpoints.differences import differences
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.checkpoints.stock_state import without_copies
from fairseq_plugins.finetuning.growth import grown
from fairseq_plugins.finetuning.language_tokens import warn_of_moved_ids
from fairseq_plugins.training.persistence import optimizer_state
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.sharding.shard_layout import misfits

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer

logger = logging.getLogger(__name__)

_State = dict[str, Any]
_NOT_SHARED = (
    ", unlike rank 0. Every rank reads its own part of a checkpoint, so keep it in a folder that "
    "all machines share, under one path."
)
_FOR_A_NEW_RUN = ". --finetune-from-model takes the options from it if no architecture is named."


def read_together(path: Path, group: Any) -> _State:
    """Open a checkpoint on every rank. They share the checking, and so must share the verdict."""
    state, problem = {}, None
    try:
        state = open_checkpoint(path, share=(group.rank(), group.size()))
    except CheckpointError as error:
        problem = error
    own = (problem, path.exists(), _identity(state))
    problems, are_seen, saves = zip(*collectives.all_gather_objects(own, group), strict=True)
    if are_seen[0] and not all(are_seen):
        raise CheckpointError(f"Rank {are_seen.index(False)} can't see {path}{_NOT_SHARED}")
    if any(problems):
        raise max(filter(None, problems), key=lambda e: isinstance(e, DamagedCheckpointError))
    if others := [rank for rank, save in enumerate(saves) if save != saves[0]]:
        raise CheckpointError(f"Rank {others[0]} sees another {path}{_NOT_SHARED}")
    return state


def _identity(state: _State) -> tuple[float | None, int | None]:
    """What tells two saves apart, and is the same in copies of one."""
    history = state.get("optimizer_history") or [{}]
    return state.get("fsdp_mt", {}).get("time"), history[-1].get("num_updates")


def restore(
    trainer: "Trainer",
    state: _State,
    path: Path,
    reset_optimizer: bool = False,
    reset_lr_scheduler: bool = False,
    optimizer_overrides: _State | None = None,
    reset_meters: bool = False,
) -> _State:
    """Restore all but the position in the data, and return the checkpoint's extra state."""
    if not state.get("optimizer_history") or "train_iterator" not in state.get("extra_state", {}):
        raise CheckpointError(
            f"{path} holds only weights. Give it to --finetune-from-model, with a --save-dir that "
            "it is not in."
        )
    restore_weights(trainer, state, path, is_new_run=reset_optimizer)
    extra = extra_state(state)
    position = extra["train_iterator"]
    is_mid_epoch = position.get("iterations_in_epoch", 0) > 0

    if state.get("last_optimizer_state") is None and not reset_optimizer:
        logger.warning("%s has no optimizer state, so updates are counted from 0 again.", path)
    elif not reset_optimizer:
        try:
            optimizer_state.restore(trainer, state, reset_lr_scheduler, optimizer_overrides)
        except CheckpointError as error:
            raise CheckpointError(
                f"Can't resume from {path}. {error} Add --reset-optimizer to go on from its "
                "weights alone."
            ) from error
        if not (is_mid_epoch or reset_lr_scheduler):
            # The loop saves before it tells the scheduler how the epoch went.
            trainer.lr_step(position["epoch"] - 1, extra.get("val_loss"))

    trainer._previous_training_time = extra.get("previous_training_time", 0)
    trainer._start_time = time.time()
    trainer.lr_step(position["epoch"])
    if "metrics" in extra and is_mid_epoch and not reset_meters:
        metrics.load_state_dict(extra["metrics"])
        for meter in metrics.get_meters("default").values():
            if isinstance(meter, meters.TimeMeter):
                meter.reset()
    updates = trainer.get_num_updates()
    logger.info("Loaded checkpoint %s (epoch %d @ %d updates)", path, position["epoch"], updates)
    return extra


def extra_state(state: _State) -> _State:
    return {key: value for key, value in state.get("extra_state", {}).items() if "ema" not in key}


def restore_weights(trainer: "Trainer", state: _State, path: Path, is_new_run: bool) -> None:
    """Restore the task, the model, the criterion and the average, or list what doesn't fit."""
    if is_new_run:
        warn_of_moved_ids(state, trainer.task)
        state = grown(state, trainer.task.state_dict())
    problems = differences(state, trainer.cfg, trainer.task, is_new_run)
    weights = trainer.upgraded(_as_in_the_model(trainer, state["model"]))
    problems += misfits(weights, trainer.weight_shapes())
    if problems:
        raise CheckpointError(
            f"Can't resume from {path}, which is for another model:\n"
            + "".join(f"  {problem}\n" for problem in problems)
            + "Restore the options and data that it was trained with"
            + (_FOR_A_NEW_RUN if is_new_run else ", or choose another --save-dir.")
        )

    trainer._optim_history = state.get("optimizer_history") or []
    trainer.task.load_state_dict(state.get("task_state") or {})
    if trainer._optim_history:
        trainer.get_model().set_num_updates(trainer._optim_history[-1].get("num_updates", 0))
    trainer.load_weights(weights)
    if utils.has_parameters(trainer.get_criterion()):
        trainer.get_criterion().load_state_dict(state["criterion"])
    if trainer.cfg.ema.store_ema:
        extra = state.get("extra_state", {})
        if "ema" not in extra:
            logger.warning("The checkpoint has no EMA, so the average starts from its weights.")
        average = _as_in_the_model(trainer, extra.get("ema_fp32_params") or extra.get("ema") or {})
        average = {name: average.get(name, tensor) for name, tensor in weights.items()}
        trainer.ema.restore(average, trainer.cfg.ema.ema_fp32)


def _as_in_the_model(trainer: "Trainer", stored: _State) -> _State:
    """Without stock fairseq's unused copies, and with a tied weight under each of its names."""
    weights = without_copies(stored)
    for name, entry in trainer.layout.entries.items():
        if entry.name in weights:
            weights.setdefault(name, weights[entry.name])
    return weights
