"""Chooses the sentences that the subword model learns from."""

import collections
import itertools
import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fsdp_mt.corpus.columns.text_batches import chosen_parts
from fsdp_mt.corpus.preparation.splits import Split

_Sides = Sequence[tuple[Split, int]]  # where a language is: 0 for the source, 1 for the target


def balanced_sample(
    train: Sequence[Split],
    temperature: float,
    most: int,
    takes: Callable[[str, int], bool] = lambda language, side: True,
) -> list[str]:
    """Sentences of every language, in a seeded order. One that is in many pairs counts once."""
    sides = collections.defaultdict(list)
    for split in train:
        for side, language in enumerate(split.pair):
            if takes(language, side):
                sides[language].append((split, side))
    if not sides:
        return []
    sizes = {language: len(_distinct_hashes(sides[language])) for language in sorted(sides)}
    sample: list[str] = []
    for language, quota in quotas(sizes, temperature, most).items():
        sample += itertools.islice(itertools.cycle(_draw(sides[language], quota)), quota)
    random.Random(1).shuffle(sample)
    return sample


def quotas(sizes: Mapping[str, int], temperature: float, most: int) -> dict[str, int]:
    """Sentences in proportion to size ** (1 / temperature). Small languages repeat theirs.

    The largest language gives all that it has, unless that would make more than `most` in all.
    """
    largest = max(sizes.values())
    shares = {language: (size / largest) ** (1 / temperature) for language, size in sizes.items()}
    scale = min(largest, most / sum(shares.values()))
    return {language: max(1, round(scale * share)) for language, share in shares.items()}


def _distinct_hashes(sides: _Sides) -> np.ndarray:
    """In ascending order. np.unique would take several times the memory."""
    hashes = np.concatenate([split.hashes[side, split.chosen] for split, side in sides])
    hashes.sort()
    return hashes[np.append(True, hashes[1:] != hashes[:-1])]


def _draw(sides: _Sides, count: int) -> list[str]:
    """Up to so many distinct sentences. Those with the lowest hashes are a random sample."""
    highest = _distinct_hashes(sides)[:count][-1]
    drawn: dict[int, str] = {}
    for split, side in sides:
        chosen = split.chosen & (split.hashes[side] <= highest)
        lines = (line for part in chosen_parts(split.sides[side], chosen) for line in part.read())
        drawn.update(zip(split.hashes[side, chosen].tolist(), lines, strict=True))
    return [drawn[key] for key in sorted(drawn)]
