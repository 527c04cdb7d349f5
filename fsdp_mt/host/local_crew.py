"""Makes this process rank 0 of a crew on this machine."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fsdp_mt.distributed.crew import Crew
from fsdp_mt.distributed.groups import stay_on_loopback
from fsdp_mt.errors import FsdpMtError
from fsdp_mt.host.orphans import end_with_parent


@contextlib.contextmanager
def local_crew(size: int, serve: Callable[[Crew], None]) -> Iterator[Crew]:
    """The other ranks call `serve`, and end when the block does or this process dies."""
    stay_on_loopback()
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, threads // size)
    with tempfile.TemporaryDirectory(prefix="fsdp-mt-") as scratch, contextlib.ExitStack() as stack:
        store = Path(scratch, "store")
        for rank in range(1, size):
            arguments = (serve, Crew(rank, size, rank, size), store, threads, os.getpid())
            process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield stack.enter_context(Crew(0, size, 0, size).joined(store))


def _work(
    serve: Callable[[Crew], None], crew: Crew, store: Path, threads: int, parent: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too
    end_with_parent(parent)
    torch.set_num_threads(threads)
    with contextlib.suppress(FsdpMtError, OSError), crew.joined(store):  # rank 0 reports these
        serve(crew)
