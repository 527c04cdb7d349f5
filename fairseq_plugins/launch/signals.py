"""SIGTERM, SIGUSR1 and Ctrl-C, which tell any or all of a job's processes to end."""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.persistence.resumable import ResumableTrainer
from fsdp_mt.host.orphans import end_with_parent

logger = logging.getLogger(__name__)

INTERRUPTED = 128 + signal.SIGINT  # the exit status after Ctrl-C

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}
# In seconds. `timeout` and other wrappers send one signal twice: to a process, and to its group.
_SAME_INTERRUPT = 0.5

# Signals come to a process, and not to any object in it.
_is_catching = False
_was_signalled = False
_count = 0
_interrupted_at: float | None = None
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


def exit_if_interrupted() -> None:
    """After Ctrl-C, the status must keep a script from going on as if the run were complete."""
    global _interrupted_at
    if _interrupted_at is not None:
        _interrupted_at = None  # for a program that catches this, and starts another run
        sys.exit(INTERRUPTED)


@contextlib.contextmanager
def handled_by(action: Callable[[int], None], abort: Callable[[], None]) -> Iterator[None]:
    """`action` gets each signal's number, but for a second Ctrl-C, which calls `abort`."""
    global _interrupted_at
    _interrupted_at = None
    if threading.current_thread() is not threading.main_thread():
        yield  # the signals are the business of the program that has started this thread
        return

    def handle(number: int, frame: Any) -> None:
        global _count, _interrupted_at
        _count += 1
        if number == signal.SIGINT:
            if _interrupted_at is None:
                _interrupted_at = time.monotonic()
                _announce_interrupt()
            elif time.monotonic() - _interrupted_at > _SAME_INTERRUPT:
                abort()
        action(number)

    # A shell has its background jobs ignore Ctrl-C, which is meant for the foreground.
    is_deaf = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    numbers = _SIGNALS - {signal.SIGINT} if is_deaf else _SIGNALS
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _announce_interrupt() -> None:
    if multiprocessing.parent_process() is None:  # or else its launcher does
        # Python's streams can't be entered from a handler, and Ctrl-C may have ended their reader.
        with contextlib.suppress(OSError):
            os.write(2, b"\nfsdp-mt: Stopping. Press Ctrl-C again to stop at once, unsaved.\n")


@contextlib.contextmanager
def caught() -> Iterator[None]:
    """Only take note of the signals, and shield the data workers that start meanwhile."""
    global _is_catching, _was_signalled
    _is_catching = True
    try:
        with handled_by(_take_note, abort=lambda: os._exit(INTERRUPTED)):
            yield
    finally:
        _is_catching = _was_signalled = False


def _take_note(number: int) -> None:
    global _was_signalled
    _was_signalled = True


# torch makes a data worker die of SIGTERM, and its rank with it. fairseq offers no way to run code
# in a worker, so the signals are blocked as it is forked, and a thread in it takes them.


def _before_fork() -> None:
    _forking.parent = os.getpid()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _is_catching else None


def _in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        threading.Thread(target=_obey_only, args=(_forking.parent,), daemon=True).start()
        end_with_parent(_forking.parent)  # torch's worker would wait to hand over its last batches
        sys.excepthook = functools.partial(_report_unless_cut_off, sys.excepthook)


def _report_unless_cut_off(report: Callable[..., Any], kind: type, *details: Any) -> None:
    """A rank that is killed as it takes a batch breaks the connection, which is no fault here."""
    if not issubclass(kind, ConnectionError | EOFError):
        report(kind, *details)


def _obey_only(parent: int) -> Any:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
