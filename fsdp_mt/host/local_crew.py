"""Makes this process rank 0 of a crew on this machine."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from fsdp_mt.distributed.crew import Crew
from fsdp_mt.distributed.groups import stay_on_loopback
from fsdp_mt.errors import FsdpMtError, TrainingError
from fsdp_mt.host.orphans import end_with_parent


@contextlib.contextmanager
def local_crew(size: int, serve: Callable[[Crew], None]) -> Iterator[Crew]:
    """The other ranks call `serve`, and end when the block does or this process dies."""
    stay_on_loopback()
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, threads // size)
    with tempfile.TemporaryDirectory(prefix="fsdp-mt-") as scratch, contextlib.ExitStack() as stack:
        store, context = Path(scratch, "store"), multiprocessing.get_context("spawn")
        greetings = {}
        for rank in range(1, size):
            greetings[rank], theirs = context.Pipe(duplex=False)
            arguments = (serve, Crew(rank, size, rank, size), store, threads, os.getpid(), theirs)
            process = context.Process(target=_work, args=arguments)
            with theirs, _holding_ctrl_c():
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
        for rank, greeting in greetings.items():
            _await_start(rank, greeting)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield stack.enter_context(Crew(0, size, 0, size).joined(store))


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """A process that starts within this doesn't hear it, even while it imports."""
    resource_tracker.ensure_running()  # its own start would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _await_start(rank: int, greeting: Connection) -> None:
    """torch's own wait for a rank notices neither its death nor Ctrl-C."""
    try:
        with greeting:
            greeting.recv_bytes()
    except EOFError:
        raise TrainingError(
            f"Rank {rank} ended as it started. If it printed no error, it may have been killed for "
            "lack of memory."
        ) from None


def _work(
    serve: Callable[[Crew], None],
    crew: Crew,
    store: Path,
    threads: int,
    parent: int,
    greeting: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too
    end_with_parent(parent)
    # fairseq makes a lock at import. Under "spawn", Python would warn of it after each kill.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(threads)
    with greeting:
        greeting.send_bytes(b"started")
    with contextlib.suppress(FsdpMtError, OSError), crew.joined(store):  # rank 0 reports these
        serve(crew)
