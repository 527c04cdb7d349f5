"""SIGTERM and SIGUSR1, with which schedulers tell any or all of a job's processes to end."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.persistence.resumable import ResumableTrainer

logger = logging.getLogger(__name__)

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}

# Signals come to a process, and not to any object in it.
_is_catching = False
_was_signalled = False
_count = 0
_forking = threading.local()


class Stop(BaseException):
    """Ends a run that was signalled, and has saved."""


class StopOnSignal(Callback):
    """Has all ranks finish the update, save and stop, once one of them has been signalled."""

    def __init__(self, trainer: ResumableTrainer) -> None:
        self._trainer = trainer
        self._was_signalled = False  # on any rank
        self._save: Callable[[], None] | None = None

    def numbers_to_sum(self) -> Sequence[float]:
        return [_was_signalled]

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
            raise Stop


def count() -> int:
    """How many signals this process has handled, as a rank or as their launcher."""
    return _count


@contextlib.contextmanager
def handled_by(action: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # the signals are the business of the program that has started this thread
        return

    def handle(number: int, frame: Any) -> None:
        global _count
        _count += 1
        action(number)

    earlier = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def caught() -> Iterator[None]:
    """Only take note of the signals, and shield the data workers that start meanwhile."""
    global _is_catching, _was_signalled
    _is_catching = True
    try:
        with handled_by(_take_note):
            yield
    finally:
        _is_catching = _was_signalled = False


def _take_note(number: int) -> None:
    global _was_signalled
    _was_signalled = True


# torch makes a data worker die of SIGTERM, and its rank with it. fairseq offers no way to run code
# in a worker, so the signals are blocked as it is forked, and a thread in it takes them.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _is_catching else None


def _in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _obey_only(parent: int) -> Any:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
