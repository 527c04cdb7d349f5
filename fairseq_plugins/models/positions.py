"""fairseq's position embeddings, which here also take positions that are known beforehand."""

from typing import Any

import torch.nn.functional as F
from fairseq import modules
from torch import Tensor

from fairseq_plugins.adapters.module_adapter import like_the_model
from fsdp_mt.errors import OptionError


class LearnedPositionalEmbedding(modules.LearnedPositionalEmbedding):
    def forward(self, input: Tensor, *args: Any, positions: Any = None, **kwargs: Any) -> Tensor:
        if positions is None:
            return super().forward(input, *args, **kwargs)
        return F.embedding(positions, self.weight, self.padding_idx)


class SinusoidalPositionalEmbedding(modules.SinusoidalPositionalEmbedding):
    weights: Any  # None until it is needed, or a table that follows a buffer's type and device
    _outgrown: tuple[Tensor, ...] = ()  # earlier tables, which a graph may still read

    def forward(self, input: Tensor, *args: Any, positions: Any = None, **kwargs: Any) -> Tensor:
        """With `positions`, only the length of `input`'s rows matters."""
        if positions is None:
            return super().forward(input, *args, **kwargs)
        table, size = self.weights, self.padding_idx + 1 + input.size(1)
        if table is None or size > table.size(0):
            self._outgrown += (table,)
            table = self.get_embedding(2 * size, self.embedding_dim, self.padding_idx)
        if (table := like_the_model(table, self)) is not self.weights:
            self.weights = table
        return table.index_select(0, positions)


_OURS = (SinusoidalPositionalEmbedding, LearnedPositionalEmbedding)


def embed_positions(module: Any, positions: Tensor, grid: Tensor) -> Tensor:
    """The vectors of these positions, (tokens), which lie in rows as long as `grid`'s."""
    if not isinstance(module, _OURS):
        # fairseq builds its own class, and a new module would draw other initial weights.
        ours = [kind for kind in _OURS if type(module) is kind.__base__]
        if not ours:
            raise OptionError(
                f"fsdp_transformer can't give its positions to a {type(module).__name__}. Use one "
                "of fairseq's two position embeddings, or --arch transformer."
            )
        module.__class__ = ours[0]
    return module(grid, positions=positions)
