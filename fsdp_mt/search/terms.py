"""A beam search whose translations hold given terms, in any order.

It is the dynamic beam allocation of Post and Vilar (2018). Candidates fall into banks by how many
of the terms' tokens they hold, and the banks take turns to fill the beam.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_mt.search.choosers import Candidates, likeliest

_NONE = -1


class TermChooser:
    """`terms` has the tokens of each term of each sentence. Some sentences may have none."""

    def __init__(
        self, width: int, terms: Sequence[Sequence[Sequence[int]]], eos: int, device: torch.device
    ) -> None:
        self.width, self._eos = width, eos
        longest = max(len(term) for own in terms for term in own)
        table = torch.full((len(terms), max(map(len, terms)), longest + 1), _NONE)
        for sentence, own in enumerate(terms):
            for number, term in enumerate(own):
                table[sentence, number, : len(term)] = torch.tensor(term)
        self._terms = table.to(device)

    def choose(
        self, log_probs: Tensor, totals: Tensor, tokens: Tensor, sentences: Tensor
    ) -> Candidates:
        terms = self._terms[sentences]  # (batch, terms, longest + 1)
        wanted = terms.gather(2, _progress(tokens, terms).mT).mT  # (batch, beams, terms)
        log_probs[..., self._eos].masked_fill_((wanted != _NONE).any(dim=2), -math.inf)
        offered = self._offer(log_probs, totals, wanted)

        history = tokens.take_along_dim(offered.parents[..., None], dim=1)
        progress = _progress(torch.cat([history, offered.tokens[..., None]], dim=2), terms)
        is_whole = progress == (terms != _NONE).sum(dim=2)[:, None]
        # Terms that start alike can't all be finished from one start, so only one of them counts.
        banks = (progress * is_whole).sum(dim=2) + (progress * ~is_whole).amax(dim=2)
        is_live = offered.totals.isfinite()
        turns = ((banks[..., None] == banks[:, None]) & is_live[:, None]).tril(-1).sum(dim=2)
        places = (turns * terms[0].numel() - banks).masked_fill_(
            ~is_live, torch.iinfo(torch.long).max
        )
        order = places.argsort(dim=1, stable=True)
        return Candidates(*(each.gather(1, order) for each in offered))

    def _offer(self, log_probs: Tensor, totals: Tensor, wanted: Tensor) -> Candidates:
        """The best of all, and for each beam its own best and the next token of each term."""
        best = log_probs.argmax(dim=2, keepdim=True)
        own = torch.cat([best, torch.where(wanted == _NONE, best, wanted)], dim=2)
        beams = torch.arange(own.size(1), device=own.device)[:, None].expand_as(own)
        extra = (log_probs.gather(2, own) + totals[..., None], own, beams)
        usual = likeliest(log_probs, totals, 2 * self.width)
        joined = [torch.cat([a, b.flatten(1)], dim=1) for a, b in zip(usual, extra, strict=True)]
        order = joined[0].argsort(dim=1, descending=True, stable=True)
        found = Candidates(*(each.gather(1, order) for each in joined))
        names = found.parents * log_probs.size(2) + found.tokens
        found.totals.masked_fill_((names[..., None] == names[:, None]).tril(-1).any(2), -math.inf)
        return found


def _progress(tokens: Tensor, terms: Tensor) -> Tensor:
    """A term's length if a hypothesis holds it, or else how much of it the hypothesis ends with.

    From (batch, n, length) and (batch, terms, longest + 1) to (batch, n, terms).
    """
    shape = (*tokens.shape[:2], terms.size(1))
    progress = tokens.new_zeros(shape)
    starts = tokens.new_ones((*shape, tokens.size(2) + 1), dtype=torch.bool)
    for done in range(min(terms.size(2) - 1, tokens.size(2))):
        starts = starts[..., :-1] & (tokens[:, :, None, done:] == terms[:, None, :, done, None])
        is_last = terms[:, None, :, done + 1] == _NONE
        progress.masked_fill_(torch.where(is_last, starts.any(dim=3), starts[..., -1]), done + 1)
    return progress
