"""The output projection and the label-smoothed loss together, a chunk of tokens at a time."""

from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from fsdp_mt.nn.linear import widen

# Enough rows for the products to run at full speed.
_CHUNK_TOKENS = {"cpu": 256, "cuda": 1024}

# Most of a softmax over a large vocabulary lies below fp16's smallest number, unless it is scaled.
_FP16_GRAD_SCALE = 2.0**14


class Loss(NamedTuple):
    """Sums over the tokens, but for `by_token`. Only `smoothed` has a gradient."""

    smoothed: torch.Tensor
    nll: torch.Tensor
    correct: torch.Tensor  # tokens whose target is the likeliest word; 0 unless counted
    by_token: torch.Tensor  # (tokens): the terms of `smoothed`


def projected_cross_entropy(
    features: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    smoothing: float,
    count_correct: bool = False,
) -> Loss:
    """The loss of the logits `features @ weight.T`, which never exist whole.

    As in fairseq, the target has probability `1 - smoothing` and the other words share the rest.

    Args:
        features: (tokens, embed_dim), without padding.
        weight: (vocabulary, embed_dim).
        target: (tokens).
    """
    if not torch.is_grad_enabled():
        features, weight = features.detach(), weight.detach()
    return Loss(*_ProjectedCrossEntropy.apply(features, weight, target, smoothing, count_correct))


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Takes the gradients while it has each chunk's logits, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        features: torch.Tensor,
        weight: torch.Tensor,
        target: torch.Tensor,
        smoothing: float,
        count_correct: bool,
    ) -> tuple[torch.Tensor, ...]:
        for_features, for_weight = ctx.needs_input_grad[:2]
        features, weight = widen(features), widen(weight)
        exact = torch.promote_types(weight.dtype, torch.float32)
        on_others = smoothing / (weight.size(0) - 1)
        extra_on_target = 1 - smoothing - on_others
        ctx.scale = _FP16_GRAD_SCALE if weight.dtype == torch.float16 else 1.0

        nll, all_words = (features.new_empty(target.shape, dtype=exact) for _ in range(2))
        correct = target.new_zeros(())
        features_grad = torch.empty_like(features, dtype=exact) if for_features else None
        weight_grad = torch.zeros_like(weight, dtype=exact) if for_weight else None
        step = _CHUNK_TOKENS[features.device.type]
        for start in range(0, target.numel(), step):
            rows = slice(start, start + step)
            words = target[rows, None]
            log_probs = (features[rows] @ weight.T).log_softmax(dim=1, dtype=exact)
            nll[rows] = -log_probs.gather(1, words).squeeze(1)
            all_words[rows] = -log_probs.sum(dim=1)
            if count_correct:
                correct += (log_probs.argmax(dim=1) == target[rows]).sum()
            if not (for_features or for_weight):
                continue

            # The logits' gradient is the predicted distribution minus the smoothed one.
            grad = log_probs.exp_().sub_(on_others)
            grad.scatter_add_(1, words, grad.new_full(words.shape, -extra_on_target))
            grad = (grad if ctx.scale == 1 else grad.mul_(ctx.scale)).to(weight.dtype)
            if features_grad is not None:
                features_grad[rows] = _product(grad, weight)
            if weight_grad is not None and grad.dtype == exact:
                weight_grad.addmm_(grad.T, features[rows])
            elif weight_grad is not None:
                weight_grad += _product(grad.T, features[rows])

        ctx.save_for_backward(features_grad, weight_grad)
        by_token, nll = extra_on_target * nll + on_others * all_words, nll.sum()
        ctx.mark_non_differentiable(nll, correct, by_token)
        return by_token.sum(), nll, correct, by_token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: torch.Tensor, *unused: Any) -> tuple[Any, ...]:
        factor = loss_grad / ctx.scale
        return (
            *(None if grad is None else grad * factor for grad in ctx.saved_tensors),
            None,
            None,
            None,
        )


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A matrix product that isn't rounded to 16 bits, where the device offers that."""
    if left.is_cuda and left.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left @ right
