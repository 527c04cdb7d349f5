"""Dropout that stores no mask: backward draws it again.

That saves memory, and also time under recomputation. A replay stops at the last tensor that
backward needs, so it leaves out a layer's last matrix product.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_LEVELS = 2**16


def dropout(x: torch.Tensor, p: float, onto: torch.Tensor | None = None) -> torch.Tensor:
    """Zero each element with probability `p`, scale the rest to keep the mean, and add `onto`.

    `p` is rounded to a multiple of 1/65,536.
    """
    dropped = round(p * _LEVELS)
    if dropped == 0:
        return x if onto is None else onto + x
    return _Dropout.apply(x, dropped, onto)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dropped: int, onto: torch.Tensor | None) -> torch.Tensor:
        draw = _draw_on_cpu if x.is_cpu else _draw_on_cuda
        kept, ctx.draw_again = draw(x, dropped)
        ctx.scale = _LEVELS / max(1, _LEVELS - dropped)
        return _masked(x, kept, ctx.scale, onto)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x, _, for_onto = ctx.needs_input_grad
        masked = _masked(grad, ctx.draw_again(), ctx.scale, None) if for_x else None
        return masked, None, grad if for_onto else None


def _masked(
    x: torch.Tensor, kept: torch.Tensor, scale: float, onto: torch.Tensor | None
) -> torch.Tensor:
    """The scale is no part of the mask, where bf16 would round it by up to 0.4%."""
    if onto is None:
        return (x * kept).mul_(scale)
    return torch.addcmul(onto, x, kept, value=scale)


_Mask = tuple[torch.Tensor, Callable[[], torch.Tensor]]  # ones and zeros, and a way to repeat them


def _draw_on_cpu(x: torch.Tensor, dropped: int) -> _Mask:
    """torch gives only the seed, as its own kernel draws a double for each element."""
    seed, shape, dtype = int(torch.randint(2**62, ())), x.shape, x.dtype

    def draw() -> torch.Tensor:
        words = np.random.SFC64(seed).random_raw((shape.numel() + 3) // 4)
        draws = torch.from_numpy(words.view(np.int16))[: shape.numel()].view(shape)
        return torch.gt(draws, dropped - 1 - _LEVELS // 2, out=torch.empty(shape, dtype=dtype))

    return draw(), draw


def _draw_on_cuda(x: torch.Tensor, dropped: int) -> _Mask:
    """The generator's state is on the host, so reading it waits for nothing."""
    shape, dtype, device = x.shape, x.dtype, x.device
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()

    def draw(generator: torch.Generator) -> torch.Tensor:
        kept = torch.empty(shape, dtype=dtype, device=device)
        return kept.bernoulli_(1 - dropped / _LEVELS, generator=generator)

    return draw(generator), lambda: draw(torch.Generator(device).set_state(state))
