"""Matrix products that stay fast in 16-bit types, on CPUs without units for them too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fsdp_mt.devices import multiplies_natively


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the type in which its device multiplies it fastest.

    Kernels for 16-bit types sum in fp32 as well, so widening doesn't change what is computed.
    """
    return tensor if multiplies_natively(tensor.device.type, tensor.dtype) else tensor.float()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, through fp32 kernels where those are the faster ones."""
    if multiplies_natively(x.device.type, x.dtype):
        return F.linear(x, weight, bias)
    return _WidenedLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


class _WidenedLinear(torch.autograd.Function):
    """Saves the narrow operands. Autograd would save fp32 copies, which FSDP can't free."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight)
        wide_bias = None if bias is None else bias.float()
        return F.linear(input.float(), weight.float(), wide_bias).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        for_input, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(end_dim=-2).float()  # (tokens, out_features)
        # Autograd casts each of these to the type of what it is the gradient of.
        return (
            (rows @ weight.float()).view(input.shape) if for_input else None,
            rows.T @ input.flatten(end_dim=-2).float() if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )
