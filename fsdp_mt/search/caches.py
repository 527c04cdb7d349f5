"""The keys and values that a Transformer's decoder keeps while it searches.

They are allocated once, and no choice of beams moves them. A sentence's beams write their keys side
by side, and attend as so many queries of one row. A mask shows each beam only its own ancestors.
The same beams share one copy of the source's keys.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_mt.nn.attention import attention_bias
from fsdp_mt.nn.inference_kernels import InferenceKernels


class SearchCache:
    """What all layers share.

    Args:
        source: the encoder's output, (batch, length, width), whose `padding` is (batch, length).
        steps, beams: the most that the search may have.
    """

    def __init__(
        self, source: Tensor, padding: Tensor, steps: int, beams: int, kernels: InferenceKernels
    ) -> None:
        self.source, self.kernels = source, kernels
        self.slots, self.used = steps * beams, 0
        self.source_bias = attention_bias(padding[:, None, None], source.dtype)
        self.bias: Tensor | None = None  # of this step: (batch, 1, beams, used)
        self._layers: list[LayerCache] = []
        self._ancestry: Tensor | None = None
        if beams > 1:
            nothing = padding.new_ones(()).expand(len(source), 1, beams, self.slots)
            self._ancestry = attention_bias(nothing, source.dtype)

    def new_layer(self) -> "LayerCache":
        self._layers.append(LayerCache(self))
        return self._layers[-1]

    def start_step(self, beams: int) -> None:
        self.used += beams
        if self._ancestry is not None:
            self.bias = self._ancestry[:, :, :beams, : self.used]
            self.bias[..., -beams:].diagonal(dim1=2, dim2=3).zero_()

    def follow(self, parents: Tensor) -> None:
        assert self._ancestry is not None
        seen = self._ancestry[..., : self.used]
        seen[:, :, : parents.size(1)] = seen.take_along_dim(parents[:, None, :, None], dim=2)

    def keep(self, rows: list[int]) -> None:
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
        for layer in self._layers:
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

    def attend_to_self(self, attention: nn.Module, x: Tensor) -> Tensor:
        used, newest = self._shared.used, self._keys_and_values(attention, x)
        if not self.own:
            batch, heads, _, size = newest[0].shape
            self.own = [new.new_empty(batch, heads, self._shared.slots, size) for new in newest]
        for stored, new in zip(self.own, newest, strict=True):
            stored[:, :, used - x.size(1) : used] = new
        keys, values = self.own
        return self._attend(attention, x, keys[:, :, :used], values[:, :, :used], self._shared.bias)

    def attend_to_source(self, attention: nn.Module, x: Tensor) -> Tensor:
        if not self.of_source:
            made = self._keys_and_values(attention, self._shared.source)
            self.of_source = [each.contiguous() for each in made]
        keys, values = self.of_source
        return self._attend(attention, x, keys, values, self._shared.source_bias)

    def _keys_and_values(self, attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = attention.num_heads
        return self._heads(attention.k_proj, x, heads), self._heads(attention.v_proj, x, heads)

    def _heads(self, layer: nn.Linear, x: Tensor, heads: int) -> Tensor:
        return self._linear(x, layer.weight, layer.bias).unflatten(2, (heads, -1)).transpose(1, 2)

    def _attend(
        self, attention: Any, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None
    ) -> Tensor:
        queries = self._heads(attention.q_proj, x, attention.num_heads)
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self.project(attention.out_proj, mixed.transpose(1, 2).flatten(2))
