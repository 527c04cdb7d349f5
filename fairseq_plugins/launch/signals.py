"""SIGTERM and SIGUSR1, with which schedulers tell any or all of a job's processes to end."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}

_is_catching = False
_was_signalled = False
_count = 0
_forking = threading.local()


class Stop(BaseException):
    """Ends a run that was signalled, and has saved."""


def was_signalled() -> bool:
    return _was_signalled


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
