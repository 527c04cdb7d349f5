"""The lines that `fsdp-mt score` writes. They are a corpus in JSON Lines."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fsdp_mt.bulk.translating import rounded
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import json_line
from fsdp_mt.translation.jobs import Progress, ScoringJob

Item = tuple[Pair, Sequence[str]]


class Totals(NamedTuple):
    pairs: float = 0
    kept: float = 0
    tokens: float = 0  # of the pairs that have a score
    log_prob: float = 0


class PairScoring:
    """With `min_score`, a pair that scores lower or not at all has no line."""

    def __init__(self, jobs: Mapping[Pair, ScoringJob], min_score: float | None) -> None:
        self._jobs, self._min_score = jobs, min_score
        self._waiting: list[Item] = []
        self._count = 0
        self.sums: Sequence[float] = Totals()

    def skip(self, item: Item) -> None:
        self._count += 1

    def add(self, item: Item) -> None:
        pair, texts = item
        self._jobs[pair].next_line = self._count  # windows are of the whole input
        self._jobs[pair].add(texts)
        self._waiting.append(item)
        self._count += 1

    def lines(self, progress: Progress) -> Iterator[str | None]:
        waiting, self._waiting = self._waiting, []
        for pair, items in itertools.groupby(waiting, lambda item: item[0]):
            for found, (_, texts) in zip(self._jobs[pair].flush(progress), items, strict=True):
                score = rounded(found.log_prob / found.tokens) if found else None
                keeps = self._min_score is None or (score is not None and score >= self._min_score)
                own = (found.tokens, found.log_prob) if found and score is not None else (0, 0)
                self.sums = [a + b for a, b in zip(self.sums, (1, keeps, *own), strict=True)]
                record = {**dict(zip(pair, texts, strict=True)), "score": score}
                yield json_line(record) if keeps else None

    def summary(self) -> str:
        totals = Totals(*self.sums)
        text = f"Scored {totals.pairs:,.0f} pairs"
        if totals.tokens:
            mean = totals.log_prob / totals.tokens
            text += f", with a mean of {mean:.6f} nats over {totals.tokens:,.0f} tokens"
        return text + ("." if self._min_score is None else f". Kept {totals.kept:,.0f}.")
