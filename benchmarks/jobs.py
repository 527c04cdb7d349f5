"""Training jobs that take one update at a time, so that a benchmark can alternate between them."""

import contextlib
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fsdp_mt.devices import limit_kernel_caches, tune_malloc_of_children

Batch = dict[str, np.ndarray]  # "source", "previous" and "target", each (sentences, length)
PAD = 1


class Report(NamedTuple):
    """What a rank says after an update."""

    seconds: float
    peak_bytes: int  # since it started: resident on the CPU, or reserved on a GPU
    loss: float
    batch: Batch


class Turns:
    """A rank's end of the line to the benchmark."""

    def __init__(self, line: Connection) -> None:
        self._line, self._start, self._peak = line, time.perf_counter(), 0

    def wait(self) -> Any:
        """Sleep until it is this job's turn. Returns what the benchmark has sent with it."""
        self._line.send("ready")
        message = self._line.recv()
        self._start = time.perf_counter()
        return message

    def report(self, loss: float, batch: Batch) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._start
        self._peak = max(self._peak, peak_bytes())
        self._line.send(Report(seconds, self._peak, loss, batch))


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Job(contextlib.AbstractContextManager["Job"]):
    """Ranks of one thread that run `main(turns, *args)`, in the environment that torchrun gives."""

    def __init__(self, ranks: int, main: Callable[..., None], *args: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (closed on exit)
        self._lines, self._processes = [], []
        tune_malloc_of_children()  # as fsdp-mt's launcher does for CPU ranks
        context = multiprocessing.get_context("spawn")
        for rank in range(ranks):
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            env |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(env, self._log.name, theirs, main, args))
            process.start()
            theirs.close()
            self._lines.append(ours)
            self._processes.append(process)
        self._is_ready = False  # so that several jobs can start side by side

    def update(self, messages: list[Any] | None = None) -> list[Report]:
        """Have the ranks take an update. When this returns, they sleep again."""
        self._send(messages or [None] * len(self._lines))
        reports = self._receive()
        self._receive()
        return reports

    def finish(self) -> str:
        """Let the ranks run to their end, and return their log."""
        self._send([None] * len(self._lines))
        for process in self._processes:
            process.join()
        if any(process.exitcode for process in self._processes):
            sys.exit(f"A job has failed:\n{self.log()}")
        return self.log()

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def _send(self, messages: list[Any]) -> None:
        if not self._is_ready:
            self._receive()
            self._is_ready = True
        for line, message in zip(self._lines, messages, strict=True):
            line.send(message)

    def _receive(self) -> list[Any]:
        try:
            return [line.recv() for line in self._lines]
        except EOFError:
            log = self.log()
            self.__exit__()
            sys.exit(f"A job has failed:\n{log[-5000:]}")

    def __exit__(self, *error: Any) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._log.close()


def _serve(env: dict[str, Any], log: str, line: Connection, main: Any, args: Any) -> None:
    os.environ.update({key: str(value) for key, value in env.items()})
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    multiprocessing.set_start_method("fork", force=True)  # for data workers, as under torchrun
    torch.set_num_threads(1)
    limit_kernel_caches()  # as fsdp-mt does for itself
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as fsdp-mt does for gloo
    main(Turns(line), *args)


def fairseq_train(turns: Turns, flags: str) -> None:
    """`fairseq-train`, waiting for its turn before the first update and after each."""
    from fairseq.tasks import FairseqTask
    from fairseq_cli import train

    if "--user-dir" not in flags and not torch.cuda.is_available():
        from benchmarks import stock_on_cpu

        stock_on_cpu.apply()
    step, epoch, after_update = FairseqTask.train_step, train.train, train.validate_and_save
    last: list[Any] = []

    def noted_step(task: Any, sample: Any, **rest: Any) -> Any:
        result = step(task, sample, **rest)
        last[:] = result[0].detach(), sample
        return result

    def wait_then_train(*args: Any) -> Any:
        train.train = epoch
        turns.wait()
        return epoch(*args)

    def report_then_wait(*args: Any) -> Any:
        loss, sample = last
        inputs = sample["net_input"]
        tensors = (inputs["src_tokens"], inputs["prev_output_tokens"], sample["target"])
        arrays = (tensor.cpu().numpy() for tensor in tensors)
        batch = dict(zip(("source", "previous", "target"), arrays, strict=True))
        turns.report(float(loss) / sample["ntokens"], batch)
        turns.wait()
        return after_update(*args)

    FairseqTask.train_step = noted_step
    train.train, train.validate_and_save = wait_then_train, report_then_wait
    sys.argv = ["fairseq-train", *flags.split()]
    train.cli_main()
    print(f"The whole run's peak was {peak_bytes()} bytes.")
