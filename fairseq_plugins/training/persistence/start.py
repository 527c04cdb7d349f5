"""Chooses the checkpoint that a run starts from, if any, and sets the run up from it."""

import ast
import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any

from fairseq_plugins.checkpoints.contents import Checkpoint, State
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.training.persistence import loop_records, resume
from fairseq_plugins.training.persistence.data_position import iterator_at
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.randomness import set_random_state

logger = logging.getLogger(__name__)


def start_or_resume(
    settings: CheckpointSettings, trainer: Trainer, **options: Any
) -> tuple[State | None, Any]:
    """Returns the checkpoint's extra state, or None, and the training iterator."""
    loop_records.reset()
    folder, group = SaveDir(settings), trainer.group
    found = (folder.named_source(), folder.checkpoints()) if group.rank() == 0 else None
    source, own = collectives.broadcast_object(found, group)
    if not (source or own):
        logger.info("No existing checkpoint found %s", folder.last)
        return None, _first_epoch(trainer, options)

    start, (option, path) = time.monotonic(), source or (None, None)
    if option == "restore_file" and own and path not in own and group.rank() == 0:
        logger.warning(
            "--restore-file starts from %s again, and will overwrite the checkpoints in %s. A "
            "command that resumes itself takes --continue-once or --finetune-from-model instead.",
            *(path, folder.path),
        )
    if path:
        checkpoint = resume.read_together(path, trainer)
    else:
        checkpoint = _newest(folder, own, trainer, is_last_newest=not settings.no_last_checkpoints)
    if option == "finetune_from_model":
        logger.info("Finetuning the weights of %s. Everything else starts afresh.", path)
        resume.restore_weights(trainer, checkpoint, is_new_run=True)
        return checkpoint.extra_state, _first_epoch(trainer, options)

    resume.restore(
        trainer,
        checkpoint,
        reset_optimizer=settings.reset_optimizer,
        reset_lr_scheduler=settings.reset_lr_scheduler,
        optimizer_overrides=ast.literal_eval(settings.optimizer_overrides),
        reset_meters=settings.reset_meters,
    )
    logger.info("Checking and loading took %.2f seconds", time.monotonic() - start)
    if not (settings.reset_optimizer or settings.reset_meters):
        loop_records.reset(checkpoint.best_score, checkpoint.patience)
    if settings.reset_dataloader:
        return checkpoint.extra_state, _first_epoch(trainer, options)
    iterator = iterator_at(checkpoint, trainer, **options)
    trainer.lr_step(iterator.epoch)
    if states := checkpoint.random_states:
        set_random_state(states[group.rank() % len(states)], trainer.device)
    return checkpoint.extra_state, iterator


def _first_epoch(trainer: Trainer, options: dict[str, Any]) -> Any:
    iterator = trainer.get_train_iterator(epoch=1, load_dataset=True, **options)
    trainer.lr_step(iterator.epoch)
    return iterator


def _newest(
    folder: SaveDir, paths: list[Path], trainer: Trainer, is_last_newest: bool
) -> Checkpoint:
    """The last checkpoint, or else the newest of the others that is whole."""
    group, trust = trainer.group, trainer.settings.launch.trusts_checkpoints
    last = paths[0].with_name(folder.last.name)  # by rank 0's path, so that all take the same turns
    problems = [f"{last} is missing."] * (is_last_newest and last not in paths)
    remaining, is_sorted = sorted(paths, key=last.__eq__), False
    while remaining:
        if (problems or not is_last_newest) and not is_sorted:
            ages = [age_of(path, trust) for path in remaining] if group.rank() == 0 else None
            ages = collectives.broadcast_object(ages, group)
            remaining = [path for _, path in sorted(zip(ages or (), remaining, strict=True))]
            is_sorted = True
        path = remaining.pop()
        try:
            checkpoint = resume.read_together(path, trainer)
        except DamagedCheckpointError as error:
            problems.append(str(error))
            continue
        if problems and group.rank() == 0:
            logger.warning("%s Resuming from %s, the newest whole one.", " ".join(problems), path)
        return checkpoint
    raise DamagedCheckpointError(
        "\n".join(problems) + f"\nNo checkpoint in {folder.path} is whole. Restore one from a "
        "backup, or choose another --save-dir to start afresh."
    )


def age_of(path: Path, trust: bool) -> tuple[float, int]:
    """Sorts checkpoints from old to new. A faulty one is last, so it is tried and reported."""
    with contextlib.suppress(CheckpointError, LookupError):
        checkpoint = open_checkpoint(path, share=None, trust=trust)
        if checkpoint.num_updates is not None:
            return checkpoint.saved_at or 0, checkpoint.num_updates
    return math.inf, 0
