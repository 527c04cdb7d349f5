"""Takes the padding out of a batch, so that all but attention works on real tokens alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_mt.snapshot import Constant

# A GPU multiplies so fast that moving the tokens costs about as much as this share of padding.
_FREE_ON_CUDA = 1 / 8


@dataclass(frozen=True, eq=False)
class Packing(Constant):
    """Converts between a grid, (rows, length, ...), and its computed tokens, (tokens, ...).

    Without indices, the padding is computed too, and both directions are views.
    """

    shape: torch.Size  # (rows, length)
    places: Tensor | None = None  # each token's place in the flattened grid
    holes: Tensor | None = None  # the places of the padding
    tokens: Tensor | None = None  # each place's token; any for a hole

    @classmethod
    def of(cls, padding: Tensor, device: torch.device | None = None) -> "Packing":
        """From a mask, (rows, length), whose values it reads.

        Args:
            device: where the tokens will be computed, if not beside the mask.
        """
        is_hole = padding.flatten()
        holes = is_hole.nonzero().squeeze(1)
        free = _FREE_ON_CUDA * ((device or padding.device).type == "cuda")
        if not free * is_hole.numel() < holes.numel() < is_hole.numel():
            return cls(padding.shape)
        is_token = ~is_hole
        tokens = is_token.cumsum(0).sub_(1).clamp_(min=0)
        return cls(padding.shape, is_token.nonzero().squeeze(1), holes, tokens)

    def pack(self, grid: Tensor) -> Tensor:
        return grid.flatten(end_dim=1) if self.places is None else _Pack.apply(grid, self)

    def unpack(self, x: Tensor, clean: bool = True) -> Tensor:
        """Padding comes back as zeros. Unless `clean`, it has any token's values, to be masked."""
        if self.places is None:
            return x.view(*self.shape, *x.shape[1:])
        return _Unpack.apply(x, self, clean)


def _packed(grid: Tensor, packing: Any) -> Tensor:
    return grid.flatten(end_dim=1).index_select(0, packing.places)


def _unpacked(x: Tensor, packing: Any, clean: bool) -> Tensor:
    grid = x.new_empty((*packing.shape, *x.shape[1:]))
    flat = torch.index_select(x, 0, packing.tokens, out=grid.flatten(end_dim=1))
    if clean:
        flat.index_fill_(0, packing.holes, 0)
    return grid


# Each of these is the other's gradient. Autograd's own would scatter, which is slower.
class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        return _packed(grid, packing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if grad.requires_grad:
            return ctx.packing.unpack(grad), None
        return _unpacked(grad, ctx.packing, clean=True), None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, clean: bool) -> Tensor:
        ctx.packing = packing
        return _unpacked(x, packing, clean)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _packed(grad, ctx.packing), None, None
