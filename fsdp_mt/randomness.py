"""What makes a run repeat itself: the global random generators, and the choice of kernels."""

import contextlib
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that load without pickled code."""
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state()
    return {
        "python": (version, torch.tensor(words), gauss),
        "numpy": (legacy[0], torch.tensor(legacy[1].astype(np.int64)), *legacy[2:]),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, words, *rest = state["numpy"]
    np.random.set_state((kind, words.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


def seed_micro_batch(key: tuple[int, ...], gpus: Sequence[torch.device]) -> None:
    """Seed torch's generators from a few numbers. Each GPU gets a seed of its own.

    `torch.manual_seed` would visit every backend, and take longer than a small layer.
    """
    entropy = [number % 2**64 for number in key]
    seeds = np.random.SeedSequence(entropy).generate_state(1 + len(gpus), np.uint64).tolist()
    torch.default_generator.manual_seed(seeds[0])
    for gpu, seed in zip(gpus, seeds[1:], strict=True):
        torch.cuda.default_generators[gpu.index].manual_seed(seed)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Within this, torch takes kernels that are bitwise reproducible, or raises an error."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # which would write every new tensor twice
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]
