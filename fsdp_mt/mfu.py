"""What MFU is made of: a model's arithmetic for each token, and the most that a device does."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from fsdp_mt import devices


class TokenFlops(NamedTuple):
    """Of the matmuls with weights in a forward and a backward pass, without recomputation."""

    source: float
    target: float


class Matrix(NamedTuple):
    elements: int
    on_source: bool  # whether source tokens are multiplied by it, or else target tokens
    is_trained: bool
    share: float  # of the updates that use it


def token_flops(matrices: Iterable[Matrix]) -> TokenFlops:
    """An element costs 2 FLOPs in forward, 2 for the input's gradient, and 2 for its own."""
    sums = {True: 0.0, False: 0.0}
    for matrix in matrices:
        sums[matrix.on_source] += (4 + 2 * matrix.is_trained) * matrix.elements * matrix.share
    return TokenFlops(sums[True], sums[False])


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a few large matmuls of random numbers. Zeros would be faster."""
    size = 8192 if device.type == "cuda" else 512
    generator = torch.Generator(device).manual_seed(0)  # the run's own stay as they are
    matrix = torch.randn(size, size, device=device, dtype=dtype, generator=generator)
    result, best = torch.empty_like(matrix), 0.0
    for _ in range(4):
        devices.synchronize(device)
        start = time.perf_counter()
        for _ in range(3):
            torch.mm(matrix, matrix.T, out=result)
        devices.synchronize(device)
        best = max(best, 3 * 2 * size**3 / (time.perf_counter() - start))
    return best
