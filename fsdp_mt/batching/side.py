"""The sources or the targets of a micro-batch, as the layers take them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fsdp_mt.nn.packing import Packing


@dataclass(frozen=True, eq=False)
class Side:
    """Attention sees a grid of rows. All else sees the flat tokens that `packing` picks from it."""

    tokens: Tensor  # (tokens)
    positions: Tensor  # (tokens); as in fairseq, a sentence's first is the padding index plus 1
    segments: Tensor  # (rows, length): numbers a row's sentences from 1, and has 0 for padding
    packing: Packing
    shares_rows: bool = False  # whether a row may hold several sentences
    distinct: tuple[Tensor, Tensor] | None = None  # `tokens.unique(return_inverse=True)`

    @classmethod
    def of(cls, grid: Tensor, pad: int, packing: Packing | None = None) -> "Side":
        """From padded sentences, (sentences, length). It reads none of their values."""
        packing = packing or Packing(grid.shape)
        segments = grid.ne(pad).long()
        positions = segments.cumsum(dim=1).mul_(segments).add_(pad)
        return cls(packing.pack(grid), packing.pack(positions), segments, packing)

    @classmethod
    def of_last(cls, grid: Tensor, pad: int) -> "Side":
        """The newest token of each sentence that is being decoded. It attends to all of `grid`."""
        last = grid[:, -1]
        positions = torch.full_like(last, pad + grid.size(1))
        return cls(last, positions, grid.ne(pad), Packing(torch.Size((len(grid), 1))))

    @classmethod
    def of_mask(cls, padding: Tensor) -> "Side":
        """A source that has been encoded already, so that its tokens no longer matter."""
        nothing = padding.new_empty(0, dtype=torch.long)
        return cls(nothing, nothing, ~padding, Packing(padding.shape))

    def hidden_from(self, queries: "Side", is_causal: bool = False) -> Tensor:
        """True where a query must not see a key of this side: (rows, 1, queries or 1, keys)."""
        keys = self.segments[:, None, None]
        if self.shares_rows:
            own = queries.segments[:, None, :, None]
            # Padding sees everything, as a fused kernel can give NaN to a query that sees nothing.
            hidden = (keys != own) & (own != 0)
        else:
            hidden = keys == 0
        if is_causal:
            steps = torch.arange(keys.size(-1), device=keys.device)
            hidden = hidden | (steps > steps[:, None])
        return hidden
