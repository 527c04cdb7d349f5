"""Decides when a run saves and under which names, and hands its state to a writer."""

import logging
import math
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fairseq_plugins.adapters.trainer_adapter import Log
from fairseq_plugins.checkpoints.contents import LoopState, State, without_task_state
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.logged_values import loss_in
from fairseq_plugins.training.persistence import loop_records
from fairseq_plugins.training.persistence.capture import capture
from fairseq_plugins.training.persistence.data_position import position_of
from fairseq_plugins.training.persistence.divergence import refuse_diverged
from fairseq_plugins.training.persistence.writers import Writer
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.distributed import collectives
from fsdp_mt.host.worker_pages import keep_from_workers
from fsdp_mt.randomness import random_state
from fsdp_mt.serialization import shard_files
from fsdp_mt.serialization.atomic_writes import remove_checkpoint, write_checkpoint
from fsdp_mt.serialization.stored_tensors import Key, map_tensors

logger = logging.getLogger(__name__)


class Checkpointer(Callback):
    """All ranks must call its methods together."""

    def __init__(self, trainer: Trainer, writer: Writer) -> None:
        self._trainer, self._writer = trainer, writer
        self.has_unsaved_validation = False
        self._validation_loss: float | None = None  # of the present weights

    def before_update(self) -> None:
        self._writer.finish(wait=False)
        self._validation_loss = None

    def after_logging(self, logs: list[Log], is_training: bool) -> None:
        if not is_training:
            self._validation_loss = (self._validation_loss or 0.0) + loss_in(logs)

    def before_validation(self, subset: str) -> None:
        self.has_unsaved_validation = True

    def save_if_due(self, settings: CheckpointSettings, iterator: Any, score: float | None) -> None:
        """Save under every name that is due."""
        best, is_best = loop_records.best_score(), False
        if score is not None:
            better = max if settings.maximize_best_checkpoint_metric else min
            best = score if best is None or math.isnan(best) else better(best, score)
            loop_records.set_best_score(best)
            is_best = score == best
        updates = self._trainer.get_num_updates()
        facts = (iterator.epoch, updates, iterator.end_of_epoch(), score, is_best)
        self._save(settings, iterator, score, lambda folder: folder.due(*facts))

    def finish_writing(self) -> None:
        self._writer.finish()

    def saver_for_interruption(self) -> Callable[[], None]:
        """Saves at the present position, even if the loop has fetched more batches by then."""
        trainer = self._trainer
        iterator, settings = trainer.iterators["train"], trainer.settings.checkpoints
        facts, position = (
            (iterator.epoch, trainer.get_num_updates()),
            position_of(iterator, trainer),
        )
        return lambda: self._save(
            settings, iterator, None, lambda folder: folder.for_interruption(*facts), position
        )

    def _save(
        self,
        settings: CheckpointSettings,
        iterator: Any,
        score: float | None,
        choose_names: Callable[[SaveDir], list[Path]],
        position: State | None = None,
    ) -> None:
        if settings.no_save:
            return
        self._writer.finish()
        trainer, folder, start = self._trainer, SaveDir(settings), time.monotonic()
        is_first, epoch, updates = (
            trainer.group.rank() == 0,
            iterator.epoch,
            trainer.get_num_updates(),
        )
        plan = (choose_names(folder), f"{updates}-{secrets.token_hex(4)}") if is_first else None
        paths, save = collectives.broadcast_object(plan, trainer.group)
        if not paths:
            return
        refuse_diverged(trainer, self._validation_loss)
        self.has_unsaved_validation = False
        index, shard = self._own_files(save, score, position or position_of(iterator, trainer))
        draft = folder.path / f".saving{folder.suffix}.{save}"

        def write(group: Any) -> None:
            if is_first:
                for abandoned in set(folder.path.glob(f".saving{folder.suffix}.*")) - {draft}:
                    shutil.rmtree(abandoned, ignore_errors=True)
            write_checkpoint(index, shard, paths, draft, group)
            for path in folder.outdated() if is_first else ():
                remove_checkpoint(path)
            logger.info(
                "Saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.2f seconds)",
                *(paths[0], epoch, updates, score, time.monotonic() - start),
            )

        if self._writer.is_in_background:
            # The next epoch's workers start meanwhile. Their dataset may share the task's tensors.
            keep_from_workers(write, lambda _: [without_task_state(index or {}), shard])
        self._writer.start(write, trainer.group)

    def _own_files(
        self, save: str, score: float | None, position: State
    ) -> tuple[State | None, State | None]:
        """What this rank writes, on the host: the main file on rank 0, and its shard, if any."""
        trainer, group = self._trainer, self._trainer.group
        sharding = trainer.settings.sharding
        state = LoopState(
            position=position,
            last_score=score,
            best_score=loop_records.best_score(),
            patience=loop_records.patience(),
            random_states=collectives.all_gather_objects(random_state(trainer.device), group),
        ).added_to(capture(trainer, gather=not (sharding and sharding.saves_shards)))
        writers = (sharding and sharding.group_size) or group.size()
        index, shard = shard_files.split(state, save, group.rank(), writers)
        is_gathered = sharding is not None and shard is None
        is_in_use = self._writer.is_in_background and not is_gathered
        return _on_host((index if group.rank() == 0 else None, shard), is_in_use)


def _on_host(state: Any, is_in_use: bool) -> Any:
    """The state on the host, with copies of its tensors if training is to change them meanwhile."""
    moved: dict[int, torch.Tensor] = {}

    def move(key: Key, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved and not tensor.is_meta:
            # A step count that is a tensor is never gathered, and so always in use.
            moved[id(tensor)] = tensor.detach().to("cpu", copy=is_in_use or tensor.ndim == 0)
        return moved.get(id(tensor), tensor)

    return map_tensors(state, move)
