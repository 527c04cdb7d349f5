"""How much of a run's sentences each source gives, stage by stage."""

import bisect
import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError, suggest
from fsdp_mt.stream.stream_sources import Source


class Stage(NamedTuple):
    updates: int | None  # the last stage goes on to the end of the run, whatever this says
    corpus_weights: Mapping[str, float] | None  # None mixes the corpora by their sizes
    option: str  # that has set the weights, for errors


@dataclass(frozen=True)
class Schedule:
    shares: list[np.ndarray]  # for each stage: (sources), which sum to 1
    ends: list[int]  # the number of updates at the end of each stage but the last

    @classmethod
    def of(
        cls, sources: Sequence[Source], temperature: float, stages: Sequence[Stage]
    ) -> "Schedule":
        shares = [_shares(sources, temperature, s.corpus_weights, s.option) for s in stages]
        return cls(shares, list(itertools.accumulate(stage.updates or 0 for stage in stages[:-1])))

    def stage_after(self, updates: int) -> int:
        return bisect.bisect_right(self.ends, updates)

    @property
    def is_read(self) -> np.ndarray:
        """Whether each source has a share in any stage."""
        return np.any(self.shares, axis=0)


def _shares(
    sources: Sequence[Source], temperature: float, weights: Mapping[str, float] | None, option: str
) -> np.ndarray:
    if weights is None:
        return _by_direction(sources, temperature)
    corpora = np.array([source.corpus for source in sources])
    known = list(dict.fromkeys(corpora.tolist()))
    for name in weights:
        if name not in known:
            raise OptionError(
                f"{option} names the corpus {name!r}, but the training data of these directions "
                f"has only {', '.join(known)}.{suggest(name, known)}"
            )
    if not (total := math.fsum(weights.values())):
        raise OptionError(
            f"{option} leaves nothing to read. A corpus that it doesn't name has the weight 0, so "
            f"give one of {', '.join(known)} a weight above 0."
        )
    shares = np.zeros(len(sources))
    for name, weight in weights.items():
        own = np.flatnonzero(corpora == name).tolist()
        shares[own] = weight / total * _by_direction([sources[n] for n in own], temperature)
    return shares


def _by_direction(sources: Sequence[Source], temperature: float) -> np.ndarray:
    """The temperature evens out the directions. Within one, every pair is as likely."""
    pairs: collections.Counter[Pair] = collections.Counter()
    for source in sources:
        pairs[source.pair] += source.size
    most = max(pairs.values())
    # Not numpy's power, whose last bit depends on the CPU, and ranks must agree.
    of_pair = {pair: (size / most) ** (1 / temperature) / size for pair, size in pairs.items()}
    shares = [of_pair[source.pair] * source.size for source in sources]
    return np.array(shares) / math.fsum(shares)
