"""Times the CPU choices of `fsdp_mt.nn` against what they replace.

    python -m benchmarks.operations

Each pair alternates on one thread. The ratio is the median of the other's time over ours.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fsdp_mt.devices import multiplies_natively
from fsdp_mt.nn.attention import attend_by_products
from fsdp_mt.nn.dropout import dropout
from fsdp_mt.nn.linear import linear

ROUNDS = 15


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(name: str, other: Callable[[], Any], ours: Callable[[], Any]) -> None:
    other(), ours()
    ratio = statistics.median(seconds(other) / seconds(ours) for _ in range(ROUNDS))
    print(f"{name:<62}{ratio:6.2f}", flush=True)


def compare_with_backward(name: str, other: Any, ours: Any, *args: Any) -> None:
    def run(function: Any) -> None:
        output = function(*args)
        output.backward(output.detach())

    compare(name, functools.partial(run, other), functools.partial(run, ours))


def leaf(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def main() -> None:
    torch.set_num_threads(1)
    for dtype in (torch.float32, torch.bfloat16):
        kind = str(dtype).removeprefix("torch.")
        for length, p in ((16, 0.0), (16, 0.1), (128, 0.0), (128, 0.1)):
            batch = 2048 // length
            qkv = [leaf(batch, length, 8, 64, dtype=dtype).transpose(1, 2) for _ in range(3)]
            bias = torch.zeros(batch, 1, 1, length, dtype=dtype)
            name = f"scaled_dot_product_attention, {kind}, length {length}, dropout {p}"
            compare_with_backward(
                name, F.scaled_dot_product_attention, attend_by_products, *qkv, bias, p
            )
        x = leaf(2048, 512, dtype=dtype)
        compare_with_backward(f"F.dropout, {kind}", F.dropout, dropout, x, 0.3)
    if not multiplies_natively("cpu", torch.bfloat16):
        shapes = ((512, 512), (512, 512), (512,))
        operands = [leaf(*shape, dtype=torch.bfloat16) for shape in shapes]
        compare_with_backward("F.linear, bfloat16", F.linear, linear, *operands)


if __name__ == "__main__":
    main()
