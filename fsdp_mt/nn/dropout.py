"""Dropout with its residual, which can leave its mask for backward to draw again.

That saves memory, and also time under recomputation. A replay stops at the last tensor that
backward needs, so it then leaves out a layer's last matmul.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16
_NUMPY_PAYS_FROM = 4096  # elements; starting its generator takes as long as torch's draws for these


def dropout(
    x: Tensor,
    p: float,
    onto: Tensor | None = None,
    *,
    redraws: bool = False,
    by_torch: bool = False,
) -> Tensor:
    """Zero each element with probability `p`, scale the rest to keep the mean, and add `onto`.

    `p` is rounded to a multiple of 1/65,536.

    Args:
        redraws: store no mask, for some of the host's time. NumPy's masks are never stored.
        by_torch: use torch's kernel on a CPU too, as graphs and the compiler can't see NumPy's.
    """
    dropped = round(p * _LEVELS)
    if dropped and x.is_cpu and not by_torch and x.numel() >= _NUMPY_PAYS_FROM:
        return _NumpyDropout.apply(x, dropped, onto)
    if dropped and redraws and not torch.compiler.is_compiling():
        x = _RedrawnDropout.apply(x, dropped / _LEVELS)
    elif dropped:
        x = torch.native_dropout(x, dropped / _LEVELS, True)[0]
    return x if onto is None else onto + x


class _RedrawnDropout(torch.autograd.Function):
    """The gradient of dropout is the same dropout. A generator's state is on the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        ctx.generator = (
            torch.default_generator if x.is_cpu else torch.cuda.default_generators[x.get_device()]
        )
        ctx.state, ctx.p = ctx.generator.get_state(), p
        return _drop(x, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        present = ctx.generator.get_state()
        ctx.generator.set_state(ctx.state)
        masked = _drop(grad, ctx.p)
        ctx.generator.set_state(present)
        return masked, None


def _drop(x: Tensor, p: float) -> Tensor:
    """The CUDA kernel's mask also depends on the strides and the alignment, so those are fixed."""
    if x.storage_offset() or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.native_dropout(x, p, True)[0]


class _NumpyDropout(torch.autograd.Function):
    """torch gives only the seed, as its own CPU kernel draws a double for each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: int, onto: Tensor | None) -> Tensor:
        ctx.seed, ctx.dropped = int(torch.randint(2**62, ())), dropped
        return _masked(x, ctx.seed, dropped, onto)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, for_onto = ctx.needs_input_grad
        masked = _masked(grad, ctx.seed, ctx.dropped, None) if for_x else None
        return masked, None, grad if for_onto else None


_ZERO = torch.zeros((), device="cpu")


def _masked(x: Tensor, seed: int, dropped: int, onto: Tensor | None) -> Tensor:
    size = x.numel()
    draws = np.random.SFC64(seed).random_raw((size + 3) // 4).view(np.int16)[:size]
    kept = torch.empty(x.shape, dtype=x.dtype)
    torch.gt(torch.from_numpy(draws.reshape(x.shape)), dropped - 1 - _LEVELS // 2, out=kept)
    # The scale is no part of the mask, where bf16 would round it by up to 0.4%.
    scale = _LEVELS / max(1, _LEVELS - dropped)
    return torch.addcmul(_ZERO if onto is None else onto, x, kept, value=scale)
