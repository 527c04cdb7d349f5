"""Dropout whose masks are cheap to draw on CPU."""

import torch
import torch.nn.functional as F

_LEVELS = 2**16


def dropout(x: torch.Tensor, p: float) -> torch.Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the mean.

    torch's CPU kernel draws a double for each element. Here one 64-bit draw serves four elements,
    so on CPU `p` is rounded to a multiple of 1/65,536.
    """
    if p == 0:
        return x
    dropped = round(p * _LEVELS)
    if x.device.type != "cpu" or not 0 < dropped < _LEVELS:
        return F.dropout(x, p)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    keep = torch.ge(draws, dropped - _LEVELS // 2, out=torch.empty(x.shape, dtype=x.dtype))
    # Scaled after the mask is applied: in bf16, a mask of 1 / (1 - p) would be off by up to 0.4%.
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))
