"""Has a checkpoint's files written, at once or while training goes on."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from fsdp_mt.distributed import collectives

Write = Callable[[Any], None]  # takes the process group in which the ranks agree on the result


class Writer:
    """Writes at once."""

    is_in_background = False

    def start(self, write: Write, group: Any) -> None:
        write(group)

    def finish(self, wait: bool = True) -> None:
        """Raise the error, if any, of the last write. Without `wait`, only if that has ended."""


class _BackgroundWriter(Writer):
    """Writes one checkpoint at a time, in a thread that has its own way to the other ranks'."""

    is_in_background = True

    def __init__(self, thread: ThreadPoolExecutor, group: Any) -> None:
        self._thread, self._group = thread, group
        self._job: Future[None] | None = None

    def start(self, write: Write, group: Any) -> None:
        self._job = self._thread.submit(write, self._group)

    def finish(self, wait: bool = True) -> None:
        if self._job and (wait or self._job.done()):
            job, self._job = self._job, None
            job.result()


@contextlib.contextmanager
def background_writer(timeout: float) -> Iterator[Writer]:
    """With it, a save only copies the state to the host. Leaving waits for the files."""
    group: Any = collectives.SingleProcess()
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))
    with ThreadPoolExecutor(1, "checkpoint") as thread:
        writer = _BackgroundWriter(thread, group)
        yield writer
        writer.finish()
    if dist.is_initialized():
        dist.destroy_process_group(group)
