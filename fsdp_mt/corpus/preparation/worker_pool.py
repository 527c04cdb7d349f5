"""Runs a function over a stream of tasks on several cores, in order and in bounded memory."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import TypeVar

from fsdp_mt.errors import DataError

Task = TypeVar("Task")
Result = TypeVar("Result")


class WorkerPool:
    """Processes that start when there is first more than one task. `close` ends them."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count or _cores()
        self._pool: ProcessPoolExecutor | None = None

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        remaining = iter(tasks)
        first = list(itertools.islice(remaining, 2))
        tasks = itertools.chain(first, remaining)
        if self._count == 1 or len(first) < 2:
            yield from map(function, tasks)
            return
        # Forking would be quicker, but isn't safe in a caller that has threads.
        self._pool = self._pool or ProcessPoolExecutor(
            self._count, multiprocessing.get_context("spawn"), _follow_parent
        )
        running: collections.deque[Future[Result]] = collections.deque()
        try:
            for task in tasks:
                running.append(self._pool.submit(function, task))
                if len(running) > 2 * self._count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BrokenExecutor as error:
            raise DataError("A worker died, perhaps out of memory. Try fewer --workers.") from error

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _cores() -> int:
    """Those that this process may use, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end if it is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
