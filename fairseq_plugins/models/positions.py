"""fairseq's position embeddings, which here also take positions that are known beforehand."""

from typing import Any

import torch.nn.functional as F
from fairseq import modules
from torch import Tensor


class LearnedPositionalEmbedding(modules.LearnedPositionalEmbedding):
    def forward(self, input: Tensor, *args: Any, positions: Any = None, **kwargs: Any) -> Tensor:
        if positions is None:
            return super().forward(input, *args, **kwargs)
        return F.embedding(positions, self.weight, self.padding_idx)


class SinusoidalPositionalEmbedding(modules.SinusoidalPositionalEmbedding):
    weights: Tensor  # a plain attribute, which follows the type and device of a buffer

    def forward(self, input: Tensor, *args: Any, positions: Any = None, **kwargs: Any) -> Tensor:
        """With `positions`, only the length of `input`'s rows matters."""
        if positions is None:
            return super().forward(input, *args, **kwargs)
        table, size = self.weights, self.padding_idx + 1 + input.size(1)
        if size > table.size(0):
            table = self.get_embedding(size, self.embedding_dim, self.padding_idx)
        if (table := table.to(self._float_tensor)) is not self.weights:
            self.weights = table
        return table.index_select(0, positions)


def take_known_positions(module: Any) -> None:
    """Turn the one that fairseq has built into ours. A new one would draw other initial weights."""
    for ours in (LearnedPositionalEmbedding, SinusoidalPositionalEmbedding):
        if type(module) is ours.__base__:
            module.__class__ = ours
