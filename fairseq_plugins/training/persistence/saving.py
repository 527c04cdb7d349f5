"""Takes a trainer's state and has it written, at once or while training goes on."""

import contextlib
import datetime
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.training.model_setup import fsdp_options
from fairseq_plugins.training.persistence import loop_state
from fairseq_plugins.training.persistence.data_position import position_of
from fsdp_mt.distributed import collectives
from fsdp_mt.host.worker_pages import keep_from_workers
from fsdp_mt.randomness import random_state
from fsdp_mt.serialization import shard_files
from fsdp_mt.serialization.atomic_writes import remove_checkpoint, write_checkpoint
from fsdp_mt.serialization.stored_tensors import Key, map_tensors

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer

logger = logging.getLogger(__name__)


class _Background:
    """A thread that writes one checkpoint at a time, and its own way to the other ranks'."""

    def __init__(self, timeout: float) -> None:
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.job: Future[None] | None = None
        self.group: Any = collectives.SingleProcess()
        if dist.is_initialized():
            self.group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))


_background: _Background | None = None


@contextlib.contextmanager
def in_background(timeout: float) -> Iterator[None]:
    """Within this, a save only copies the state to the host. Leaving waits for the files."""
    global _background
    _background = background = _Background(timeout)
    try:
        with background.thread:
            yield
            finish_writing()
    finally:
        _background = None
    if dist.is_initialized():
        dist.destroy_process_group(background.group)


def finish_writing(wait: bool = True) -> None:
    """Raise the error, if any, of a save in the background."""
    if _background and _background.job and (wait or _background.job.done()):
        job, _background.job = _background.job, None
        job.result()


def save_if_due(cfg: Any, trainer: "Trainer", iterator: Any, score: float | None) -> None:
    """Save under every name that is due. All ranks must call it."""
    best, is_best = loop_state.best_score(), False
    if score is not None:
        better = max if cfg.maximize_best_checkpoint_metric else min
        best = score if best is None or best != best else better(best, score)  # NaN is no record
        loop_state.set_best_score(best)
        is_best = score == best
    facts = (iterator.epoch, trainer.get_num_updates(), iterator.end_of_epoch(), score, is_best)
    _save(cfg, trainer, iterator, score, lambda folder: folder.due(*facts))


def saver_for_signal(cfg: Any, trainer: "Trainer", iterator: Any) -> Callable[[], None]:
    """Saves at the present position, even if the loop has fetched more batches by then."""
    facts, position = (iterator.epoch, trainer.get_num_updates()), position_of(iterator, trainer)
    return lambda: _save(
        cfg, trainer, iterator, None, lambda folder: folder.for_interruption(*facts), position
    )


def _save(
    cfg: Any,
    trainer: "Trainer",
    iterator: Any,
    score: float | None,
    choose_names: Callable[[SaveDir], list[Path]],
    position: dict[str, Any] | None = None,
) -> None:
    if cfg.no_save:
        return
    finish_writing()
    start, group, folder = time.monotonic(), trainer.group, SaveDir(cfg)
    is_first, epoch, updates = group.rank() == 0, iterator.epoch, trainer.get_num_updates()
    plan = (choose_names(folder), f"{updates}-{secrets.token_hex(4)}") if is_first else None
    paths, save = collectives.broadcast_object(plan, group)
    if not paths:
        return

    state = trainer.checkpoint_state(gather=not trainer.cfg.distributed_training.use_sharded_state)
    state["extra_state"] |= loop_state.loop_state() | {
        "val_loss": score,
        "train_iterator": position or position_of(iterator, trainer),
        "random_states": collectives.all_gather_objects(random_state(trainer.device), group),
    }
    writers = fsdp_options(trainer.cfg).shard_group_size or group.size()
    index, shard = shard_files.split(state, save, group.rank(), writers)
    is_gathered = trainer.is_fsdp and shard is None
    is_in_use = _background is not None and not is_gathered
    own_index, shard = _on_host((index if is_first else None, shard), is_in_use)
    draft = folder.path / f".saving{folder.suffix}.{save}"

    def write(group: Any) -> None:
        if is_first:
            for abandoned in set(folder.path.glob(f".saving{folder.suffix}.*")) - {draft}:
                shutil.rmtree(abandoned, ignore_errors=True)
        write_checkpoint(own_index, shard, paths, draft, group)
        for path in folder.outdated() if is_first else ():
            remove_checkpoint(path)
        logger.info(
            "Saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.2f seconds)",
            *(paths[0], epoch, updates, score, time.monotonic() - start),
        )

    if _background:
        # The next epoch's workers start meanwhile. Their dataset may share the task's tensors.
        keep_from_workers(write, lambda _: [(own_index or {}) | {"task_state": None}, shard])
        _background.job = _background.thread.submit(write, _background.group)
    else:
        write(group)


def _on_host(state: Any, is_in_use: bool) -> Any:
    """The state on the host, with copies of its tensors if training is to change them meanwhile."""
    moved: dict[int, torch.Tensor] = {}

    def move(key: Key, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved and not tensor.is_meta:
            # A step count that is a tensor is never gathered, and so always in use.
            moved[id(tensor)] = tensor.detach().to("cpu", copy=is_in_use or tensor.ndim == 0)
        return moved.get(id(tensor), tensor)

    return map_tensors(state, move)
