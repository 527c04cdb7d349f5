"""Ends a run on a scheduler's signal: all ranks finish the update, save, and stop."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from fairseq_plugins.launch import signals
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.persistence.resumable import ResumableTrainer

logger = logging.getLogger(__name__)


class StopOnSignal(Callback):
    def __init__(self, trainer: ResumableTrainer) -> None:
        self._trainer = trainer
        self._was_signalled = False  # on any rank
        self._save: Callable[[], None] | None = None

    def numbers_to_sum(self) -> Sequence[float]:
        return [signals.was_signalled()]

    def receive_sums(self, sums: np.ndarray) -> None:
        self._was_signalled = bool(sums[0])

    def after_update(self) -> None:
        if self._was_signalled:
            # The loop may yet validate and save as it would have, but the time may not be enough.
            updates = self._trainer.get_num_updates()
            logger.info("A signal has come: saving and stopping after %d updates.", updates)
            self._save = self._trainer.checkpointer.saver_for_interruption()
            self._save()

    def before_update(self) -> None:
        self._stop_if_saved()

    def before_loading_epoch(self) -> None:
        self._stop_if_saved()

    def _stop_if_saved(self) -> None:
        if self._save:
            if self._trainer.checkpointer.has_unsaved_validation:
                self._save()  # as patience and the scheduler have counted that validation
            raise signals.Stop
