"""`--heartbeat-timeout`: ends a rank whose step has stalled.

fairseq's wrapper sends Ctrl-C's signal, which a rank of ours only notes until its update is done.
It also counts calls of the model, of which a graph's replay makes none.
"""

import contextlib
import faulthandler
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

logger = logging.getLogger(__name__)

_STDERR = 2


def within(seconds: float | None) -> AbstractContextManager[None]:
    """End the process if this context lasts longer. None is no limit."""
    return contextlib.nullcontext() if seconds is None else _timed(seconds)


@contextlib.contextmanager
def _timed(seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, _end_process, [seconds])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _end_process(seconds: float) -> None:
    faulthandler.dump_traceback(_STDERR)
    logger.error(
        "This rank has made no progress in %g seconds, so it ends. Its threads' stacks are above. "
        "If it is only slow, raise --heartbeat-timeout.",
        seconds,
    )
    os._exit(1)  # the stalled thread would take no exception
