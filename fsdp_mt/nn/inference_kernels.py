"""Linear layers for passes without gradients. On a CPU they use oneDNN, also in fp32.

Its kernels are up to twice as fast (docs/performance.md). For the few rows of a decoder's step,
they are faster again on weights that were put into their own layout beforehand.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_mt.devices import multiplies_natively
from fsdp_mt.nn.linear import linear
from fsdp_mt.torch_compat import onednn_layout, onednn_linear

_FEWEST_WEIGHTS = 2**16  # below this, compiling a kernel for each batch size doesn't pay


class InferenceKernels(TorchFunctionMode):
    """A decoder's step calls `linear`. As a context, it takes over every `F.linear`.

    Args:
        reorders: whether `linear` reads weights in oneDNN's layout, which may round differently.
        keeps: whether it keeps those copies, as the weights won't change or move.
    """

    def __init__(self, reorders: bool = False, keeps: bool = False) -> None:
        super().__init__()
        self._reorders, self._keeps = reorders, keeps
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # the weight is kept, and so its id

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (copy := self._copies.get(id(weight))):
            if not (self._reorders and _suits_onednn(weight)):
                return _as_laid_out(input, weight, bias)
            copy = onednn_layout(weight.detach(), None), weight
            if self._keeps:
                self._copies[id(weight)] = copy
        return onednn_linear.default(input, copy[0], bias, "none", [], "")

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_as_laid_out if function is F.linear else function)(*args, **(kwargs or {}))


def _as_laid_out(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(weight) and input.dtype == weight.dtype and input.numel():
        return onednn_linear.default(input, weight, bias, "none", [], "")
    return linear(input, weight, bias)


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and onednn_linear is not None
        and weight.numel() >= _FEWEST_WEIGHTS
        and weight.dtype in (torch.float32, torch.bfloat16)
        and multiplies_natively("cpu", weight.dtype)
    )
