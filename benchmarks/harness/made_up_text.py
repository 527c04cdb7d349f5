"""A corpus of any size, for benchmarks that are given none."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fsdp_mt.corpus.pairs import Pair

_LETTERS = (("bcdfghlmnprstw", "aeiouy"), ("bdfghklmnrstzß", "aeiouäöü"))


def made_up_pairs() -> Iterator[tuple[str, str]]:
    return ((source, target) for source, target in made_up_rows(2))


def made_up_rows(languages: int) -> Iterator[list[str]]:
    """Sentences of 4 to 24 words, drawn by Zipf's law from 50,000 words for each language."""
    rng, words = np.random.default_rng(0), 50_000
    lexicons = []
    for consonants, vowels in itertools.islice(itertools.cycle(_LETTERS), languages):
        syllables = [c + v + end for c in consonants for v in vowels for end in ("", "n", "r")]
        lengths = (1 + int(np.log10(rank + 1) / 1.7) for rank in range(words))
        lexicons.append(np.array(["".join(rng.choice(syllables, n)) for n in lengths], object))
    while True:
        ends = rng.integers(4, 25, 10_000).cumsum().tolist()
        ranks = (words ** rng.random(ends[-1])).astype(int)
        texts = [lexicon[ranks].tolist() for lexicon in lexicons]
        for start, end in itertools.pairwise([0, *ends]):
            yield [" ".join(text[start:end]) + "." for text in texts]


def write(prefix: Path, pair: Pair, pairs: Iterator[tuple[str, str]], count: int) -> None:
    with (
        open(f"{prefix}.{pair.source}", "w", encoding="utf-8") as sources,
        open(f"{prefix}.{pair.target}", "w", encoding="utf-8") as targets,
    ):
        for number in range(count):
            source, target = next(pairs, None) or sys.exit(f"The corpus ends at pair {number:,}.")
            sources.write(f"{source}\n")
            targets.write(f"{target}\n")
