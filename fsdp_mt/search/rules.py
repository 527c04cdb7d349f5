"""The tokens that a hypothesis must take at a step, and those that it must not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FREE = -1


class Rules:
    """Those of a batch. Lengths count every token that the decoder chooses, but for EOS.

    Args:
        prefixes: the tokens that each sentence starts with.
        longest: each sentence's limit, after which it gets EOS.
        no_repeat: the size of the n-grams that may come only once, or 0.
    """

    def __init__(
        self,
        prefixes: Sequence[Sequence[int]],
        longest: Sequence[int],
        *,
        shortest: int,
        no_repeat: int,
        eos: int,
        pad: int,
        device: torch.device,
    ) -> None:
        self.eos, self.steps = eos, max(longest) + 1
        self.given = min(map(len, prefixes))  # the steps at which no sentence has a choice
        self._pad, self._shortest, self._no_repeat = pad, shortest, no_repeat
        self._forcing_steps = {*range(max(map(len, prefixes))), *longest}
        rows = [
            [*prefix, *[_FREE] * (limit - len(prefix)), *[eos] * (self.steps - limit)]
            for prefix, limit in zip(prefixes, longest, strict=True)
        ]
        self.forced = torch.tensor(rows, device=device)  # (sentences, steps)

    def apply(self, log_probs: Tensor, tokens: Tensor, sentences: Tensor) -> None:
        """Set the forbidden ones of `log_probs`, (batch, beams, vocabulary), to -inf.

        Args:
            tokens: (batch, beams, step + 1), which start with the decoder's first input.
            sentences: the place that each row had in the batch at its start.
        """
        step = tokens.size(2) - 1
        if step not in self._forcing_steps:
            self._forbid(log_probs, tokens)
            return
        forced = self.forced[sentences, step][:, None, None].expand(-1, log_probs.size(1), 1)
        is_forced, places = forced != _FREE, forced.clamp(min=0)
        before = log_probs.gather(2, places)  # what is forced outranks what is forbidden
        self._forbid(log_probs, tokens)
        kept = torch.where(is_forced, before, log_probs.gather(2, places))
        log_probs.masked_fill_(is_forced, -math.inf).scatter_(2, places, kept)

    def _forbid(self, log_probs: Tensor, tokens: Tensor) -> None:
        step = tokens.size(2) - 1
        log_probs[..., self._pad] = -math.inf
        if step < self._shortest:
            log_probs[..., self.eos] = -math.inf
        if 0 < self._no_repeat <= step:
            forbid_repeats(log_probs, tokens[..., 1:], self._no_repeat)


def forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Forbid each token that would end an n-gram of `size` that `tokens` hold already."""
    grams = tokens.unfold(-1, size, 1)  # (..., places, size)
    would_repeat = (grams[..., :-1] == grams[..., -1:, 1:]).all(dim=-1)
    penalties = torch.where(would_repeat, -math.inf, 0.0).to(log_probs.dtype)
    log_probs.scatter_add_(-1, grams[..., -1], penalties)
