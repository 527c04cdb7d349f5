"""Linear layers: several in one matmul, and fast in 16 bits on CPUs without units for them too."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling

from fsdp_mt.devices import multiplies_natively
from fsdp_mt.nn.saved_tensors import are_kept_briefly
from fsdp_mt.torch_compat import has_hooks, onednn_linear


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the type in which its device multiplies it fastest.

    Kernels for 16-bit types sum in fp32 as well, so widening doesn't change what is computed.
    """
    is_slow = (
        tensor.is_cpu and tensor.itemsize == 2 and not multiplies_natively("cpu", tensor.dtype)
    )
    return tensor.float() if is_slow else tensor


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, through fp32 kernels where those are the faster ones."""
    if not x.is_cpu or is_compiling() or multiplies_natively("cpu", x.dtype):
        return F.linear(x, weight, bias)
    return _JointLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if (
            not input.is_cpu
            or input.itemsize > 2
            or is_compiling()
            or torch.is_autocast_enabled("cpu")
        ):
            return F.linear(input, self.weight, self.bias)
        return _JointLinear.apply(input, self.weight, self.bias)


class LastLinear(nn.Linear):
    """For a layer's end. torch's own matmul saves its operands first, so a replay can skip it."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


def joint_linear(x: torch.Tensor, layers: Sequence[Any]) -> torch.Tensor:
    """The outputs of several layers with biases, side by side, from one matmul."""
    if len(layers) == 1:
        return layers[0](x)
    if any(map(_is_customised, layers)) or torch.is_autocast_enabled(x.device.type):
        return torch.cat([layer(x) for layer in layers], dim=-1)
    if is_compiling() or _can_save_copies(x):
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        return F.linear(x, torch.cat(weights), torch.cat(biases))
    return _JointLinear.apply(x, *[p for layer in layers for p in (layer.weight, layer.bias)])


def _can_save_copies(x: torch.Tensor) -> bool:
    """Whether autograd may save the joined weights, which costs the host less than `_JointLinear`.

    Under recomputation, what it saves lasts only for the layer's own backward pass. 16 bits on a
    CPU need the kernels that `_JointLinear` chooses.
    """
    return (not x.is_cpu or x.itemsize > 2) and are_kept_briefly()


def _is_customised(layer: nn.Module) -> bool:
    """Whether it has been replaced or hooked, and so must be called."""
    return type(layer) is not Linear or has_hooks(layer)


def _affine(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` without a gradient, and on the CPU without its extra pass for the bias."""
    if x.is_cpu and x.dtype == torch.bfloat16 and x.numel():
        return onednn_linear(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return widen(tensors[0] if len(tensors) == 1 else torch.cat(list(tensors)))


class _JointLinear(torch.autograd.Function):
    """Saves the operands as given. Autograd would save joined or widened copies of the weights,
    which FSDP can't free."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *weights_and_biases: Any) -> torch.Tensor:
        weights, biases = weights_and_biases[::2], weights_and_biases[1::2]
        ctx.save_for_backward(x, *weights)
        bias = None if biases[0] is None else _joined(biases)
        return _affine(widen(x), _joined(weights), bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs, sizes = ctx.needs_input_grad, [weight.size(0) for weight in weights]
        rows = widen(grad.flatten(end_dim=-2))  # (tokens, out_features)
        # Autograd casts each of these to the type of what it is the gradient of.
        grads: list[torch.Tensor | None] = [None] * len(needs)
        if needs[0]:
            grads[0] = (rows @ _joined(weights).to(rows.dtype)).view(x.shape)
        if any(needs[1::2]):
            grads[1::2] = (rows.T @ x.flatten(end_dim=-2).to(rows.dtype)).split(sizes)
        if any(needs[2::2]):
            grads[2::2] = rows.sum(dim=0).split(sizes)
        return tuple(grads)
