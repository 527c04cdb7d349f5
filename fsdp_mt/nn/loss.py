"""The output projection and the label-smoothed loss together, a chunk of tokens at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from fsdp_mt.nn.chunks import BLOCK, loss_chunk_tokens
from fsdp_mt.nn.compiled import compiled
from fsdp_mt.nn.linear import widen

# Most of a softmax over a large vocabulary lies below fp16's smallest number, unless it is scaled.
_FP16_GRAD_SCALE = 2.0**14


class Loss(NamedTuple):
    """Sums over the tokens, but for `by_token`. Only `smoothed` has a gradient."""

    smoothed: torch.Tensor
    nll: torch.Tensor
    counts: torch.Tensor  # (2): the tokens whose target is the likeliest word, and all; or empty
    by_token: torch.Tensor  # (tokens): the terms of `smoothed`


def projected_cross_entropy(
    features: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    smoothing: float,
    ignored: int = -1,
    count_correct: bool = False,
    compiles: bool = False,
    bias: torch.Tensor | None = None,
) -> Loss:
    """The loss of the logits `features @ weight.T + bias`, which never exist whole.

    As in fairseq, the target has probability `1 - smoothing` and the other words share the rest.

    Args:
        features: (tokens, embed_dim).
        weight: (vocabulary, embed_dim).
        target: (tokens).
        ignored: a word that gives its tokens a weight of 0. Leaving them out would need a wait.
        compiles: whether the softmax and its gradient are one compiled kernel.
        bias: (vocabulary).
    """
    if not torch.is_grad_enabled():
        features, weight = features.detach(), weight.detach()
        bias = None if bias is None else bias.detach()
    options = smoothing, ignored, count_correct, compiled(_score_fused) if compiles else _score
    return Loss(*_ProjectedCrossEntropy.apply(features, weight, bias, target, *options))


def _score(
    logits: torch.Tensor, words: torch.Tensor, shares: tuple[float, float], scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's negative log-probability of its word, and the sum of those of all words.

    Args:
        logits: (tokens, vocabulary). With a `scale`, they give way to their gradient times it.
        words: (tokens, 1).
        shares: the smoothed truth's probability of each word, and what the target has beyond it.
    """
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # One softmax serves both the loss and its gradient, as exp is the slow part.
    probs = wide.softmax(dim=1)
    log_sum = wide.amax(dim=1) - probs.amax(dim=1).log_()
    nll = log_sum - wide.gather(1, words).squeeze(1)
    all_words = log_sum * logits.size(1) - wide.sum(dim=1)
    if scale is not None:
        probs.scatter_add_(1, words, probs.new_full(words.shape, -shares[1]))
        if scale == 1:
            torch.sub(probs, shares[0], out=logits)
        else:
            torch.mul(probs.sub_(shares[0]), scale, out=logits)
    return nll, all_words


def _score_fused(
    logits: torch.Tensor, words: torch.Tensor, shares: tuple[float, float], scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`_score` for the compiler, which then needs no fp32 copy of the logits."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_word = torch.arange(logits.size(1), device=logits.device) == words
    log_sum = wide.logsumexp(dim=1)
    nll = log_sum - wide.where(is_word, 0).sum(dim=1)
    all_words = log_sum * logits.size(1) - wide.sum(dim=1)
    if scale is not None:
        logits.copy_(((wide - log_sum[:, None]).exp() - shares[0] - shares[1] * is_word) * scale)
    return nll, all_words


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Takes the gradients while it has each chunk's logits, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        features: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        target: torch.Tensor,
        smoothing: float,
        ignored: int,
        count_correct: bool,
        score: Any,
    ) -> tuple[torch.Tensor, ...]:
        for_features, for_weight, for_bias = ctx.needs_input_grad[:3]
        ctx.dtypes = features.dtype, weight.dtype, None if bias is None else bias.dtype
        vocabulary, counted = weight.size(0), target != ignored
        features, weight = widen(features * counted[:, None]), _aligned(widen(weight))
        exact = torch.promote_types(weight.dtype, torch.float32)
        on_others = smoothing / (vocabulary - 1)
        shares = on_others, 1 - smoothing - on_others
        ctx.scale = _FP16_GRAD_SCALE if weight.dtype == torch.float16 else 1.0
        scale = ctx.scale if for_features or for_weight or for_bias else None

        scores, likeliest = [], []
        features_grad = torch.empty_like(features, dtype=exact) if for_features else None
        weight_grad = torch.zeros_like(weight, dtype=exact) if for_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=exact) if for_bias else None
        step = loss_chunk_tokens(vocabulary, features.is_cuda)
        buffer = features.new_empty(min(step, target.numel()), weight.size(0))
        for start in range(0, target.numel(), step):
            rows = slice(start, start + step)
            logits = torch.mm(features[rows], weight.T, out=buffer[: target[rows].numel()])
            if bias is not None:
                logits[:, :vocabulary] += bias
            for block, words in _blocks(logits[:, :vocabulary], target[rows, None]):
                if count_correct:
                    likeliest.append(block.argmax(dim=1))
                scores.append(score(block, words, shares, scale))
            if features_grad is not None:
                torch.mul(_matmul(logits, weight), counted[rows, None], out=features_grad[rows])
            if weight_grad is not None and logits.dtype == exact:
                weight_grad.addmm_(logits.T, features[rows])
            elif weight_grad is not None:
                for block, grad in _blocks(weight_grad, logits.T):
                    block += _matmul(grad, features[rows])
            if bias_grad is not None:
                bias_grad += _matmul(counted[None, rows].to(logits.dtype), logits)[0]

        ctx.save_for_backward(
            features_grad,
            None if weight_grad is None else weight_grad[:vocabulary],
            None if bias_grad is None else bias_grad[:vocabulary],
        )
        nll, all_words = (torch.cat(parts) * counted for parts in zip(*scores, strict=True))
        by_token, nll = torch.add(shares[1] * nll, all_words, alpha=on_others), nll.sum()
        counts = target.new_empty(0)
        if count_correct:
            counts = torch.stack([(torch.cat(likeliest) == target) & counted, counted]).sum(dim=1)
        ctx.mark_non_differentiable(nll, counts, by_token)
        ctx.set_materialize_grads(False)
        return by_token.sum(), nll, counts, by_token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: torch.Tensor, *unused: Any) -> tuple[Any, ...]:
        grads = (
            None if grad is None else _scaled(grad, loss_grad / ctx.scale, dtype)
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return *grads, *[None] * 5


def _aligned(weight: torch.Tensor) -> torch.Tensor:
    """A GPU's fast kernels need a multiple of 8 words. Those that are added have logits of 0."""
    missing = -weight.size(0) % 8
    return F.pad(weight, (0, 0, 0, missing)) if weight.is_cuda and missing else weight


def _blocks(matrix: torch.Tensor, *beside: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """A few rows at a time, with the same rows of the other tensors."""
    rows = BLOCK[matrix.device.type] // matrix.size(1)
    return zip(*(tensor.split(max(rows, 1)) for tensor in (matrix, *beside)), strict=True)


def _scaled(matrix: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scaled = torch.empty_like(matrix, dtype=dtype)
    for block, result in _blocks(*torch.atleast_2d(matrix, scaled)):
        torch.mul(block, factor, out=result)
    return scaled


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A matmul that isn't rounded to 16 bits, where the device offers that."""
    if left.is_cuda and left.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left @ right
