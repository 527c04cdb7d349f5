"""Scaled dot-product attention, and the additive masks that it takes."""

import torch
import torch.nn.functional as F

from fsdp_mt.nn.dropout import dropout
from fsdp_mt.nn.linear import widen

# On a CPU, torch's 16-bit softmax is ten times slower along rows that don't fill a vector register.
_SHORT_ROW = 32


def attention_bias(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask from a boolean one that is True where a key must not be seen.

    It is finite, so that a query that sees nothing (left padding) gives no NaN.
    """
    lowest = max(torch.finfo(dtype).min / 2, -1e9)
    *others, keys = hidden.shape
    # Rows start at multiples of 16, or else torch's CUDA kernel pads a copy in every layer.
    room = hidden.new_zeros((*others, keys + -keys % 16 * hidden.is_cuda), dtype=dtype)
    return room[..., :keys].masked_fill_(hidden, lowest)


def attention_weights(
    query: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """How much each query attends to each key: (batch, heads, queries, keys)."""
    # matmul would copy the keys anyway, and much more slowly once they are transposed.
    scores = widen(query) @ widen(key).contiguous().transpose(-1, -2)
    scale = query.size(-1) ** -0.5
    if scores.is_cpu and scores.itemsize == 2 and scores.size(-1) < _SHORT_ROW:
        bias = None if bias is None else bias.movedim(-1, 0).contiguous()
        by_key = _softmax(scores.movedim(-1, 0).contiguous(), scale, bias, dim=0)
        return by_key.movedim(0, -1).contiguous()
    return _softmax(scores, scale, bias, dim=-1)


def _softmax(
    scores: torch.Tensor, scale: float, bias: torch.Tensor | None, dim: int
) -> torch.Tensor:
    return (scores * scale if bias is None else torch.add(bias, scores, alpha=scale)).softmax(dim)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    dropout_p: float,
    by_torch: bool = False,
) -> torch.Tensor:
    """Attention over (batch, heads, length, head_dim) tensors, with a bias of four dimensions.

    On CPU, torch's kernel is the faster one only in fp32 without dropout (docs/performance.md).
    `by_torch` takes it all the same, for graphs and the compiler.
    """
    if query.is_cuda or by_torch or (dropout_p == 0 and query.dtype == torch.float32):
        return F.scaled_dot_product_attention(query, key, value, bias, dropout_p)
    return attend_by_products(query, key, value, bias, dropout_p)


def attend_by_products(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    dropout_p: float,
) -> torch.Tensor:
    weights = dropout(attention_weights(query, key, bias), dropout_p)
    return (weights @ widen(value)).to(value.dtype)
