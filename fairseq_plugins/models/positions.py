"""fairseq's position embeddings, for positions that were worked out beforehand."""

from typing import Any

import torch.nn.functional as F
from fairseq.modules import LearnedPositionalEmbedding, SinusoidalPositionalEmbedding
from torch import Tensor


def embed_positions(module: Any, positions: Tensor, longest: int) -> Tensor:
    """The vectors of these positions, (tokens), in sentences of at most `longest` tokens."""
    if isinstance(module, LearnedPositionalEmbedding):
        return F.embedding(positions.to(module.weight.device), module.weight, module.padding_idx)
    table = _sinusoids(module, module.padding_idx + 1 + longest)
    return table.index_select(0, positions.to(table.device))


def _sinusoids(module: SinusoidalPositionalEmbedding, size: int) -> Tensor:
    """The table is a plain attribute, which follows the type and device of a buffer."""
    table = module.weights
    if size > table.size(0):
        table = module.get_embedding(size, module.embedding_dim, module.padding_idx)
    table = table.to(module._float_tensor)
    if table is not module.weights:
        module.weights = table
    return table
