"""What a rank offers a benchmark, whichever system it runs, and how its updates are timed."""

import re
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

PAD = 1


class Batch(NamedTuple):
    """A micro-batch as arrays of (sentences, length)."""

    source: np.ndarray
    previous: np.ndarray
    target: np.ndarray


class Trainee(Protocol):
    """A model and its optimizer, with the finished host batches of all its updates."""

    def update(self) -> Any:
        """Take the next update. Returns what `nats` takes, without waiting for the device."""

    def nats(self, result: Any) -> float:
        """The loss of a target token in that update."""

    def micro_batch_methods(self) -> list[tuple[Any, str]]:
        """The methods, by owner and name, whose calls are part of a micro-batch."""


class Turn(NamedTuple):
    seconds: float
    peak_bytes: int
    loss: float  # of its last update


def timed_turn(trainee: Trainee, updates: int) -> Turn:
    """Only the end waits for a GPU, so that the host can run ahead as it does in training."""
    synchronize()
    start = time.perf_counter()
    for _ in range(updates):
        result = trainee.update()
    synchronize()
    return Turn(time.perf_counter() - start, peak_bytes(), trainee.nats(result))


def thread_seconds(trainee: Trainee, updates: int) -> float:
    """The processor time that this thread spends on one update."""
    start = time.thread_time()
    for _ in range(updates):
        trainee.update()
    return (time.thread_time() - start) / updates


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def peak_bytes() -> int:
    """Since the rank started: resident on the CPU, or reserved on a GPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
