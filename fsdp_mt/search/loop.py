"""The loop of a search. With `Likeliest`, it finds what fairseq's beam search does."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fsdp_mt.search.choosers import Candidates, Chooser
from fsdp_mt.search.rules import Rules


class Stepper(Protocol):
    """A decoder that has been given a batch of sources."""

    def log_probs(self, tokens: Tensor) -> Tensor:
        """Of the next token, in fp32: from (batch, beams, length) to (batch, beams, vocabulary)."""

    def follow(self, parents: Tensor) -> None:
        """Each new beam goes on from this one of its sentence: (batch, new beams)."""

    def keep(self, rows: list[int]) -> None:
        """The batch now has only these of its sentences, in this order."""


class Ended(NamedTuple):
    tokens: list[int]  # without the decoder's first input and EOS
    total: float  # the sum of the log-probabilities, with that of EOS
    place: int  # among the candidates of its last step


class Ensemble:
    """Several steppers as one, which gives the mean of their probabilities."""

    def __init__(self, steppers: Sequence[Stepper]) -> None:
        self._steppers = steppers

    def log_probs(self, tokens: Tensor) -> Tensor:
        return mean_probability([stepper.log_probs(tokens) for stepper in self._steppers])

    def follow(self, parents: Tensor) -> None:
        for stepper in self._steppers:
            stepper.follow(parents)

    def keep(self, rows: list[int]) -> None:
        for stepper in self._steppers:
            stepper.keep(rows)


def mean_probability(log_probs: list[Tensor]) -> Tensor:
    """The logarithm of it."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(log_probs).logsumexp(dim=0).sub_(math.log(len(log_probs)))


def search(stepper: Stepper, chooser: Chooser, rules: Rules, start: int) -> list[list[Ended]]:
    """Each sentence's hypotheses, as they ended. It has none if all had a probability of 0 or NaN.

    A sentence has one beam until its first choice, and leaves the batch when it is done.

    Args:
        start: the decoder's first input.
    """
    batch, width = len(rules.forced), chooser.width
    found: list[list[Ended]] = [[] for _ in range(batch)]
    sentences = torch.arange(batch, device=rules.forced.device)
    tokens = sentences.new_full((batch, 1, 1), start)
    totals = sentences.new_zeros((batch, 1), dtype=torch.float32)
    missing = torch.full_like(sentences, width)
    for step in range(rules.given):
        forced = rules.forced[:, None, step, None]
        totals += stepper.log_probs(tokens).gather(2, forced)[..., 0]
        tokens = torch.cat([tokens, forced], dim=2)

    while True:
        log_probs = stepper.log_probs(tokens)
        rules.apply(log_probs, tokens, sentences)
        offered = chooser.choose(log_probs, totals, tokens, sentences)
        is_eos = offered.tokens == rules.eos
        ends = (is_eos & offered.totals.isfinite())[:, :width]
        _collect(found, ends, offered, tokens, sentences)
        missing -= ends.sum(dim=1)

        totals, newest, parents = offered
        totals = totals.masked_fill(is_eos, -math.inf)
        if totals.size(1) > width:
            going_on = is_eos.argsort(dim=1, stable=True)[:, :width]
            totals, newest, parents = (x.gather(1, going_on) for x in (totals, newest, parents))
        goes_on = ((missing > 0) & totals.isfinite().any(dim=1)).tolist()
        if not any(goes_on):
            return [own[:width] for own in found]
        tokens = torch.cat([tokens.take_along_dim(parents[..., None], 1), newest[..., None]], 2)
        if not all(goes_on):
            rows = _filling_holes(goes_on)
            stepper.keep(rows)
            kept = sentences.new_tensor(rows)
            sentences, missing, tokens, totals, parents = (
                each[kept] for each in (sentences, missing, tokens, totals, parents)
            )
        if width > 1:
            stepper.follow(parents)


def _collect(
    found: list[list[Ended]], ends: Tensor, offered: Candidates, tokens: Tensor, sentences: Tensor
) -> None:
    rows, places = ends.nonzero().unbind(1)
    if len(rows):
        ended = tokens[rows, offered.parents[rows, places], 1:]
        columns = (sentences[rows], ended, offered.totals[rows, places], places)
        for sentence, *fields in zip(*(column.tolist() for column in columns), strict=True):
            found[sentence].append(Ended(*fields))


def _filling_holes(goes_on: list[bool]) -> list[int]:
    """The rows that stay. The last take the places of those that leave, so that few must move."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
