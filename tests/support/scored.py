"""A model that looks its translations up, and text to score it on."""

import random

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.errors import OptionError

_TEXT = "der Hund, die Katze läuft (schnell) über eine Straße und schläft 3-mal im Haus."
WORDS = _TEXT.split()


class FakeModel:
    """`outputs` has the lines of each direction, which are those that it was trained on."""

    def __init__(self, outputs, languages=None, tags=()):
        self.outputs, self.tags, self.calls = outputs, tags, []
        self.pairs = parse_pairs(",".join(outputs))
        self.languages = languages or {code for pair in self.pairs for code in pair}
        self.cycle = self  # as torch's modules have them

    def direction(self, pair, tag):
        if not set(pair) <= set(self.languages):
            raise OptionError(f"The model lacks a language of {pair}.")
        if tag and tag not in self.tags:
            raise OptionError(f"The model has no tag {tag}.")

    def translate(self, lines, pair, tag, beam, **options):
        self.calls.append((str(pair), beam, tag))
        output = self.outputs.get(str(pair), lines)
        if isinstance(output, BaseException):
            raise output
        return list(output) if lines else []


def sentences(seed, noise, count=40):
    """The same sentences for each seed, but for a share of their words."""
    base, own = random.Random(0), random.Random(seed)
    lines = [base.choices(WORDS, k=base.randint(4, 12)) for _ in range(count)]
    return [
        " ".join(
            " ".join(own.choices(WORDS, k=own.randint(0, 2))) if own.random() < noise else word
            for word in line
        )
        for line in lines
    ]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
