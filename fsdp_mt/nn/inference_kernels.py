"""Linear layers for passes without gradients. On a CPU they use oneDNN, also in fp32.

Its kernels are up to twice as fast (docs/performance.md). For the few rows of a decoder's step,
they are faster again on weights that were put into their own layout beforehand.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_mt.devices import multiplies_natively
from fsdp_mt.nn.linear import linear
from fsdp_mt.torch_compat import onednn_layout, onednn_linear

_FEWEST_WEIGHTS = 2**16  # below this, compiling a kernel for each batch size doesn't pay
_MOST_COPIED_BYTES = 2**30


class InferenceKernels(TorchFunctionMode):
    """Call `linear`, or enter it as a context in which every `F.linear` is that.

    Args:
        constant: weights that won't change. Up to 1 GiB of them are copied into oneDNN's layout.
    """

    def __init__(self, constant: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._multiply = onednn_linear and onednn_linear.default
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # the weight is kept, and so its id
        room = _MOST_COPIED_BYTES
        for weight in filter(_suits_onednn, constant):
            if weight.nbytes <= room:
                room -= weight.nbytes
                self._copies[id(weight)] = onednn_layout(weight.detach(), None), weight

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if copy := self._copies.get(id(weight)):
            weight = copy[0]
        elif not (_suits_onednn(weight) and input.dtype == weight.dtype and input.numel()):
            return linear(input, weight, bias)
        if input.numel() == input.size(-1):  # for one row alone, the two layouts round differently
            return self._multiply(input.expand(2, *input.shape), weight, bias, "none", [], "")[0]
        return self._multiply(input, weight, bias, "none", [], "")

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self.linear if function is F.linear else function)(*args, **(kwargs or {}))


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and onednn_linear is not None
        and weight.numel() >= _FEWEST_WEIGHTS
        and weight.dtype in (torch.float32, torch.bfloat16)
        and multiplies_natively("cpu", weight.dtype)
    )
