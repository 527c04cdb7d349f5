"""Takes the padding out of a batch, so that all but attention works on real tokens alone."""

from dataclasses import dataclass
from typing import Any

import torch

# A GPU multiplies so fast that moving the tokens costs about as much as this share of padding.
_FREE_ON_CUDA = 1 / 8


@dataclass(frozen=True)
class Packing:
    """Converts between (batch, length, width) and (tokens, width). Padding comes back as zeros."""

    shape: torch.Size  # (batch, length)
    places: torch.Tensor  # each token's place in the flattened batch
    holes: torch.Tensor  # the places of the padding
    tokens: torch.Tensor  # each place's token; any for a hole

    @classmethod
    def of(cls, padding: torch.Tensor) -> "Packing | None":
        """From a mask, (batch, length). None if there is too little padding, or nothing else."""
        is_hole = padding.flatten()
        holes = is_hole.nonzero().squeeze(1)
        if not _FREE_ON_CUDA * padding.is_cuda * is_hole.numel() < holes.numel() < is_hole.numel():
            return None
        places = is_hole.argsort(stable=True)[: -holes.numel()]
        return cls(padding.shape, places, holes, (~is_hole).cumsum(0).sub_(1).clamp_(min=0))


def pack(x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    return x if packing is None else _Move.apply(x, packing, True)


def unpack(x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    return x if packing is None else _Move.apply(x, packing, False)


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient. Autograd's own would scatter, which is slower."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packing: Packing, packs: bool) -> torch.Tensor:
        ctx.packing, ctx.packs = packing, packs
        if packs:
            return x.flatten(end_dim=1).index_select(0, packing.places)
        padded = x.new_empty(*packing.shape, x.size(1))
        rows = torch.index_select(x, 0, packing.tokens, out=padded.flatten(end_dim=1))
        rows.index_fill_(0, packing.holes, 0)
        return padded

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Move.apply(grad, ctx.packing, not ctx.packs), None, None
