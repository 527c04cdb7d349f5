"""fairseq's searches that take no account of a language token at the start of the target."""

import math
from typing import Any

import torch
from fairseq import search
from fairseq.data import Dictionary
from torch import Tensor

_Candidates = tuple[Tensor, Tensor, Tensor]  # scores, tokens and beams, each (batch, candidates)


class AfterLanguageToken(search.Search):
    """Starts another search at the second step, since the first one's token is given.

    Left to itself, a constrained search would offer other first tokens, or forbid the given one.
    Either fills its beams with impossible hypotheses.
    """

    def __init__(self, dictionary: Dictionary, inner: search.Search, token: int) -> None:
        super().__init__(dictionary)
        self._inner, self._token = inner, token
        self.supports_constraints = inner.supports_constraints
        self.stop_on_max_len = inner.stop_on_max_len

    def init_constraints(self, constraints: Tensor | None, beam_size: int) -> None:
        self._inner.init_constraints(constraints, beam_size)

    def prune_sentences(self, kept: Tensor) -> None:
        self._inner.prune_sentences(kept)

    def update_constraints(self, kept: Tensor) -> None:
        self._inner.update_constraints(kept)

    def step(self, step: int, lprobs: Tensor, scores: Tensor, *more: Any) -> _Candidates:
        """`lprobs` is (batch, beam, vocabulary), and `scores` is (batch, beam, step)."""
        if step == 0:
            first = lprobs[:, :, self._token].clone()
            tokens = torch.full_like(first, self._token, dtype=torch.long)
            return first, tokens, torch.zeros_like(tokens)
        if step > 1:
            return self._inner.step(step, lprobs, scores, *more)
        lprobs = lprobs + scores  # which a search doesn't add in its first step
        for row, states in enumerate(getattr(self._inner, "constraint_states", ())):
            if not states[0].finished:
                lprobs[row, :, self.eos] = -math.inf
        return self._inner.step(0, lprobs, None, *more)


class SourceLengthSearch(search.LengthConstrainedBeamSearch):
    """`--match-source-len` where only one side has a language token, which fairseq would count.

    Args:
        more: the target's language tokens, less the source's and its tag.
    """

    def __init__(self, dictionary: Dictionary, more: int) -> None:
        super().__init__(dictionary, 1, more, 1, more)
        self.stop_on_max_len = True  # an empty source has only one translation

    def step(self, step: int, lprobs: Tensor, *more: Any) -> _Candidates:
        lprobs[step >= self.src_lengths + self.max_len_b] = -math.inf  # EOS is then allowed again
        return super().step(step, lprobs, *more)
