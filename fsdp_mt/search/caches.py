"""The keys and values that a Transformer's decoder keeps while it searches.

They are allocated once, and no choice of beams moves them. A sentence's beams write their keys side
by side, and attend as so many queries of one row. A mask shows each beam only its own ancestors.
The same beams share one copy of the source's keys.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_mt.nn.attention import attention_bias
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.nn.packing import Packing


class SearchCache:
    """What all layers share.

    Args:
        source: the encoder's output, (batch, length, width), whose `padding` is (batch, length).
        steps, beams: the most that the search may have.
    """

    def __init__(
        self, source: Tensor, padding: Tensor, steps: int, beams: int, kernels: InferenceKernels
    ) -> None:
        packing, self.kernels = Packing.of(padding), kernels
        self.source = packing.pack(source)  # (tokens, width)
        numbers = torch.arange(len(self.source), device=source.device)
        self._source_grid = packing.unpack(numbers, clean=False)[:, None]  # (batch, 1, length)
        self.slots, self.used = steps * beams, 0
        self.source_bias = attention_bias(padding[:, None, None], source.dtype)
        self.bias: Tensor | None = None  # of this step: (batch, 1, beams, used)
        self._ancestry: Tensor | None = None
        if beams > 1:
            nothing = padding.new_ones(()).expand(len(source), 1, beams, self.slots)
            self._ancestry = attention_bias(nothing, source.dtype)

    def source_by_head(self, x: Tensor, heads: int) -> Tensor:
        """From (tokens, width) to (batch, heads, length, head_dim), in one copy."""
        rows = self._source_grid * heads + torch.arange(heads, device=x.device)[:, None]
        return F.embedding(rows, x.view(len(x) * heads, -1))

    def start_step(self, beams: int) -> None:
        self.used += beams
        if self._ancestry is not None:
            self.bias = self._ancestry[:, :, :beams, : self.used]
            self.bias[..., -beams:].diagonal(dim1=2, dim2=3).zero_()

    def follow(self, parents: Tensor) -> None:
        assert self._ancestry is not None
        seen = self._ancestry[..., : self.used]
        seen[:, :, : parents.size(1)] = seen.take_along_dim(parents[:, None, :, None], dim=2)

    def keep(self, rows: list[int], layers: Iterable["LayerCache"]) -> None:
        """Only the rows that change their place are copied."""
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        places, movers = torch.tensor(moves, device=self.source.device).long().view(-1, 2).T

        def kept(whole: Tensor, filled: Tensor) -> Tensor:
            if moves:
                filled[places] = filled[movers]
            return whole[: len(rows)]

        self.source_bias = kept(self.source_bias, self.source_bias)
        if self._ancestry is not None:
            self._ancestry = kept(self._ancestry, self._ancestry[..., : self.used])
        for layer in layers:
            layer.own = [kept(each, each[:, :, : self.used]) for each in layer.own]
            layer.of_source = [kept(each, each) for each in layer.of_source]


class LayerCache:
    """One layer's keys and values, each (batch, heads, slots, head_dim), and attention over them.

    States are (batch, beams, width). An `attention` has fairseq's four projections and `num_heads`.
    """

    def __init__(self, shared: SearchCache) -> None:
        self._shared, self._linear = shared, shared.kernels.linear
        self.own: list[Tensor] = []
        self.of_source: list[Tensor] = []

    def project(self, layer: nn.Linear, x: Tensor) -> Tensor:
        return self._linear(x, layer.weight, layer.bias)

    def attend_to_self(self, attention: Any, x: Tensor) -> Tensor:
        shared, heads = self._shared, attention.num_heads
        if not self.own:
            shape = (len(x), heads, shared.slots, x.size(2) // heads)
            self.own = [x.new_empty(shape), x.new_empty(shape)]
        keys, values = self.own[0][:, :, : shared.used], self.own[1][:, :, : shared.used]
        keys[:, :, -x.size(1) :] = _by_head(self.project(attention.k_proj, x), heads)
        values[:, :, -x.size(1) :] = _by_head(self.project(attention.v_proj, x), heads)
        return self._attend(attention, x, keys, values, shared.bias)

    def attend_to_source(self, attention: Any, x: Tensor) -> Tensor:
        shared = self._shared
        if not self.of_source:
            self.of_source = [
                shared.source_by_head(self.project(layer, shared.source), attention.num_heads)
                for layer in (attention.k_proj, attention.v_proj)
            ]
        keys, values = self.of_source
        return self._attend(attention, x, keys, values, shared.source_bias)

    def _attend(
        self, attention: Any, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None
    ) -> Tensor:
        queries = _by_head(self.project(attention.q_proj, x), attention.num_heads)
        if x.is_cpu and x.dtype == torch.float32:  # twice as fast for so few queries
            scores = queries.mul_(queries.size(3) ** -0.5) @ keys.mT
            mixed = (scores if bias is None else scores.add_(bias)).softmax(dim=3) @ values
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self.project(attention.out_proj, mixed.transpose(1, 2).flatten(2))


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:2], heads, -1).transpose(1, 2)
