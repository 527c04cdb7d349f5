"""Chooses the checkpoint that a run starts from, if any, and sets the run up from it."""

import ast
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq_plugins.checkpoints.reading import find_checkpoint, open_checkpoint
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.training.persistence import loop_state, resume
from fairseq_plugins.training.persistence.data_position import iterator_at
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.randomness import set_random_state

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer

logger = logging.getLogger(__name__)


def named_source(cfg: Any) -> tuple[str, Path] | None:
    """The option that names the checkpoint to start from, and its path. None for the run's own."""
    folder = SaveDir(cfg)
    if cfg.restore_file != "checkpoint_last.pt":
        path = Path(cfg.restore_file)
        path = path.with_stem(path.stem + folder.suffix) if path.suffix == ".pt" else path
        return None if path.resolve() == folder.last.resolve() else ("restore_file", path)
    own = [path.resolve() for path in folder.checkpoints()]
    for option in ("continue_once", "finetune_from_model"):
        if cfg[option] and folder.last.resolve() not in own:
            path = find_checkpoint(Path(cfg[option]))
            if not own or path.resolve() in own:
                return option, path
    return None


def start_or_resume(cfg: Any, trainer: "Trainer", **options: Any) -> tuple[Any, Any]:
    """Returns the checkpoint's extra state, or None, and the training iterator."""
    loop_state.set_loop_state({})
    folder, group = SaveDir(cfg), trainer.group
    found = (named_source(cfg), folder.checkpoints()) if group.rank() == 0 else None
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
        state = resume.read_together(path, group)
    else:
        path, state = _newest(folder, own, group, is_last_newest=not cfg.no_last_checkpoints)
    if option == "finetune_from_model":
        logger.info("Finetuning the weights of %s. Everything else starts afresh.", path)
        resume.restore_weights(trainer, state, path, is_new_run=True)
        return resume.extra_state(state), _first_epoch(trainer, options)

    extra = resume.restore(
        *(trainer, state, path, cfg.reset_optimizer, cfg.reset_lr_scheduler),
        *(ast.literal_eval(cfg.optimizer_overrides), cfg.reset_meters),
    )
    logger.info("Checking and loading took %.2f seconds", time.monotonic() - start)
    if not (cfg.reset_optimizer or cfg.reset_meters):
        loop_state.set_loop_state(extra)
    if cfg.reset_dataloader:
        return extra, _first_epoch(trainer, options)
    iterator = iterator_at(state, trainer, **options)
    trainer.lr_step(iterator.epoch)
    if states := extra.get("random_states"):
        set_random_state(states[group.rank() % len(states)], trainer.device)
    return extra, iterator


def _first_epoch(trainer: "Trainer", options: dict[str, Any]) -> Any:
    iterator = trainer.get_train_iterator(epoch=1, load_dataset=True, **options)
    trainer.lr_step(iterator.epoch)
    return iterator


def _newest(
    folder: SaveDir, paths: list[Path], group: Any, is_last_newest: bool
) -> tuple[Path, dict[str, Any]]:
    """The last checkpoint, or else the newest of the others that is whole."""
    last = paths[0].with_name(folder.last.name)  # by rank 0's path, so that all take the same turns
    problems = [f"{last} is missing."] * (is_last_newest and last not in paths)
    remaining, is_sorted = sorted(paths, key=last.__eq__), False
    while remaining:
        if (problems or not is_last_newest) and not is_sorted:
            ages = list(map(_age, remaining)) if group.rank() == 0 else None
            ages = collectives.broadcast_object(ages, group)
            remaining = [path for _, path in sorted(zip(ages or (), remaining, strict=True))]
            is_sorted = True
        path = remaining.pop()
        try:
            state = resume.read_together(path, group)
        except DamagedCheckpointError as error:
            problems.append(str(error))
            continue
        if problems and group.rank() == 0:
            logger.warning("%s Resuming from %s, the newest whole one.", " ".join(problems), path)
        return path, state
    raise DamagedCheckpointError(
        "\n".join(problems) + f"\nNo checkpoint in {folder.path} is whole. Restore one from a "
        "backup, or choose another --save-dir to start afresh."
    )


def _age(path: Path) -> tuple[float, int]:
    """Sorts checkpoints from old to new. A file's own time is lost when it is copied."""
    try:
        state = open_checkpoint(path, share=None)
        updates = state["optimizer_history"][-1]["num_updates"]
        return state.get("fsdp_mt", {}).get("time", 0), updates
    except (CheckpointError, LookupError):
        return float("inf"), 0  # so that it is tried, and its fault reported
