"""fairseq's position embeddings, which here also take positions that are known beforehand."""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq import modules, utils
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


class MarianPositionalEmbedding(SinusoidalPositionalEmbedding):
    """The sinusoids of "Attention Is All You Need", with all sines first, counted from 0."""

    def __init__(self, embedding_dim: int, padding_idx: int) -> None:
        super().__init__(embedding_dim, padding_idx, init_size=padding_idx + 1)
        self.weights = None

    @staticmethod
    def get_embedding(num_embeddings: int, embedding_dim: int, padding_idx: Any = None) -> Tensor:
        steps = torch.arange(num_embeddings, dtype=torch.float64) - (padding_idx + 1)
        exponents = torch.arange(0, embedding_dim, 2, dtype=torch.float64) / embedding_dim
        angles = steps[:, None] / 10_000**exponents
        table = torch.cat([angles.sin(), angles[:, : embedding_dim // 2].cos()], dim=1).float()
        table[: padding_idx + 1] = 0
        return table

    def forward(self, input: Tensor, *, positions: Any = None) -> Tensor:  # type: ignore[override]
        if positions is not None:
            return super().forward(input, positions=positions)
        positions = utils.make_positions(input, self.padding_idx).flatten()
        return super().forward(input, positions=positions).unflatten(0, input.shape)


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
