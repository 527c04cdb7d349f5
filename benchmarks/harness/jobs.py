"""Ranks that stay alive and act when asked, so that a benchmark can alternate between jobs.

A job may run another checkout of fsdp-mt, so what ranks import of it must stay little.
"""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_mt.devices import limit_kernel_caches, tune_malloc_of_children

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"


class JobError(Exception):
    """A rank has died or stalled. The message ends with the end of the job's log."""


class Job(contextlib.AbstractContextManager["Job"]):
    """Ranks that run `main(line, *args)`, in the environment that torchrun gives.

    Args:
        checkout: where the ranks import fsdp-mt from. `benchmarks` is always this one.
        on_cpu: hides the GPUs. CPU ranks have one thread each, and GPU ranks choose their own.
        timeout: the most seconds to wait for an answer.
    """

    def __init__(
        self,
        ranks: int,
        main: Callable[..., None],
        *args: Any,
        checkout: Path = ROOT,
        on_cpu: bool = False,
        timeout: float = math.inf,
    ) -> None:
        self._timeout = timeout
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        (self._folder / "benchmarks").symlink_to(ROOT / "benchmarks")  # ahead of the checkout's
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        # As under torchrun. A port left for rank 0 to open could be taken by another job meanwhile.
        self._store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
        env = _environment(checkout, on_cpu or not torch.cuda.is_available(), self._store.port)
        for rank in range(ranks):
            self._start(
                env | {"RANK": f"{rank}", "LOCAL_RANK": f"{rank}", "WORLD_SIZE": f"{ranks}"}
            )
        self.send((main, args))

    def _start(self, env: dict[str, str]) -> None:
        ours, theirs = Pipe()
        code = f"from benchmarks.harness.jobs import run_rank; run_rank({theirs.fileno()})"
        with theirs, (self._folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=self._folder,
                env=env,
            )
        self._lines.append(ours)
        self._processes.append(process)

    def ask(self, message: Any = None) -> list[Any]:
        """Each rank's answer. When this returns, the ranks sleep again."""
        self.send(message)
        return self.receive()

    def send(self, message: Any) -> None:
        self.send_each([message] * len(self._lines))

    def send_each(self, messages: list[Any]) -> None:
        for line, message in zip(self._lines, messages, strict=True):
            with contextlib.suppress(OSError):  # `receive` reports a rank that has died
                line.send(message)

    def receive(self) -> list[Any]:
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + self._timeout
        while waiting := [line for line in self._lines if line not in answers]:
            ready: list[Any] = wait(waiting, timeout=1)
            try:
                answers |= {line: line.recv() for line in ready}
            except (EOFError, OSError):
                raise self._failure("A rank has died") from None
            # A dead rank's children can hold its line open.
            if not ready and any(process.poll() is not None for process in self._processes):
                raise self._failure("A rank has died")
            if not ready and time.monotonic() > deadline:
                raise self._failure(f"A rank has not answered in {self._timeout:g} seconds")
        return [answers[line] for line in self._lines]

    def finish(self) -> str:
        """Let the ranks run to their end, and return their log."""
        self.send(None)
        if any(process.wait() for process in self._processes):
            raise self._failure("A rank has failed")
        return self.log()

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def _failure(self, what: str) -> JobError:
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # so that it can finish its traceback
        self._kill()
        statuses = [process.returncode for process in self._processes]
        lines = [line[:300] for line in self.log().splitlines()[-60:]]
        return JobError("\n".join([f"{what} (exit status {statuses}). The log ends:", *lines]))

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def __exit__(self, *error: Any) -> None:
        self._kill()
        for line in self._lines:
            line.close()
        self._scratch.cleanup()


def _environment(checkout: Path, on_cpu: bool, port: int) -> dict[str, str]:
    env = _cpu_environment() if on_cpu else dict(os.environ)
    if not on_cpu:
        env.pop("OMP_NUM_THREADS", None)
    inherited = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(":") if path]
    return env | {
        "PYTHONPATH": ":".join([str(checkout.resolve()), *inherited]),
        "MASTER_ADDR": HOST,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _cpu_environment() -> dict[str, str]:
    """What fsdp-mt's launcher gives CPU ranks. GPU jobs that start later must not inherit it."""
    before = set(os.environ)
    tune_malloc_of_children()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for name in set(os.environ) - before:
        del os.environ[name]
    return env


def run_rank(descriptor: int) -> None:
    limit_kernel_caches()  # as fsdp-mt does for itself
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
        with contextlib.suppress(OSError):  # as fsdp-mt does for gloo, where it is allowed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    line = Connection(descriptor)
    main, args = line.recv()
    main(line, *args)


def serve(line: Connection, trainee: Any) -> None:
    """Answer each function that is sent with its result for this rank's trainee."""
    while function := line.recv():
        line.send(function(trainee))
