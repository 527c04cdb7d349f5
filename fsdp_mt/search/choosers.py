"""The ways to choose a step's candidates: the likeliest, or a sample."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fsdp_mt.search.blocks import BLOCK, members, per_block

_FIRST_NUCLEUS = 64  # tokens. It grows until it holds `top_p`


class Candidates(NamedTuple):
    """A token more for some of the beams. Each is (batch, candidates), with the best first."""

    totals: Tensor  # the sum of the log-probabilities; -inf where there is no candidate
    tokens: Tensor
    parents: Tensor


class Chooser(Protocol):
    width: int  # the hypotheses that each sentence gets

    def choose(
        self, log_probs: Tensor, totals: Tensor, tokens: Tensor, sentences: Tensor
    ) -> Candidates:
        """At least `width` of them. If there are no more, each stays in its place for good.

        Args:
            log_probs: (batch, beams, vocabulary), with one beam until the first choice.
            totals: (batch, beams).
            tokens: (batch, beams, step + 1).
            sentences: the place that each row had in the batch at its start.
        """


class Likeliest:
    """Beam search. Up to half of the candidates may end, and the others still fill the beam."""

    def __init__(self, width: int) -> None:
        self.width = width

    def choose(
        self, log_probs: Tensor, totals: Tensor, tokens: Tensor, sentences: Tensor
    ) -> Candidates:
        return likeliest(log_probs, totals, 2 * self.width if self.width > 1 else 1)


def likeliest(log_probs: Tensor, totals: Tensor, count: int) -> Candidates:
    """The best `count` tokens lie in the `count` blocks that have the highest maxima."""
    maxima = per_block(log_probs, torch.amax) + totals[..., None]
    best = maxima.flatten(1).topk(min(count, maxima[0].numel())).indices
    beams, blocks = best // maxima.size(2), best % maxima.size(2)
    values, tokens = members(log_probs, beams, blocks)
    values = values.add_(totals.gather(1, beams)[..., None]).flatten(1)
    found, places = values.topk(min(count, values.size(1)))
    return Candidates(found, tokens.flatten(1).gather(1, places), beams.gather(1, places // BLOCK))


class Sampler:
    """Draws by Gumbel noise, which is a hash of the sentence's key, the sample and the step.

    So a sample doesn't depend on its batch, rank or device. Rounding changes a draw only if its two
    best tokens tie, whereas it would shift all the bounds of a cumulative distribution.

    Args:
        keys: a random 64-bit number for each sentence.
        top_k: keep only so many of the likeliest tokens, or all if 0.
        top_p: of those, keep the fewest that together have this probability.
    """

    def __init__(
        self, width: int, keys: Sequence[int], temperature: float, top_k: int, top_p: float
    ) -> None:
        self.width = width
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._keys = _hashes(np.array(keys, dtype=np.uint64), 0, width)  # (sentences, samples)

    def choose(
        self, log_probs: Tensor, totals: Tensor, tokens: Tensor, sentences: Tensor
    ) -> Candidates:
        batch, beams, _ = log_probs.shape
        parents = (torch.arange(self.width, device=totals.device) % beams).expand(batch, -1)
        logits = self._narrowed(log_probs / self._temperature)
        masses = per_block(logits, torch.logsumexp)  # which broadcast from one beam to all
        count = masses.size(2) + BLOCK
        numbers = _hashes(self._keys[sentences.tolist()], tokens.size(2) * count, count)
        uniform = ((numbers >> np.uint64(12)) + 0.5) * 2.0**-52
        noise = torch.from_numpy(-np.log(-np.log(uniform))).to(totals)

        values, options = members(logits, parents, (masses + noise[..., BLOCK:]).argmax(dim=2))
        chosen = options.gather(2, (values + noise[..., :BLOCK]).argmax(2, keepdim=True))[..., 0]
        gains = log_probs.flatten(1).gather(1, parents * log_probs.size(2) + chosen)
        return Candidates(totals.gather(1, parents) + gains, chosen, parents)

    def _narrowed(self, logits: Tensor) -> Tensor:
        if not self._top_k and self._top_p == 1:
            return logits
        size = logits.size(2)
        best = logits.topk(min(self._top_k or _FIRST_NUCLEUS, size)).values
        lowest = best[..., -1:]
        if self._top_p < 1:
            whole = (best if self._top_k else logits).logsumexp(2, keepdim=True)
            while True:
                needs_more = (best - whole).exp().cumsum(2) < self._top_p
                if self._top_k or best.size(2) == size or not needs_more[..., -1].any():
                    break
                best = logits.topk(min(8 * best.size(2), size)).values
            lowest = best.gather(2, needs_more[..., :-1].sum(2, keepdim=True))
        return logits.masked_fill_(logits < lowest, -math.inf)


def _hashes(keys: np.ndarray, start: int, count: int) -> np.ndarray:
    """`count` outputs of the SplitMix64 generator that each key seeds, along a new last axis."""
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    values = keys[..., None] + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values
