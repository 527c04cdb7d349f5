"""Translation directions."""

import re
from typing import NamedTuple

from fsdp_mt.errors import OptionError


class Pair(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    def reversed(self) -> "Pair":
        return Pair(self.target, self.source)

    def is_named(self, label: str) -> bool:
        """Whether a label like en-de is this pair or its reverse, and so no language and region."""
        return label in (str(self), str(self.reversed()))


def parse_pairs(text: str) -> list[Pair]:
    """The distinct directions in a list like "en-de,en-fr"."""
    pairs = []
    for item in text.split(","):
        match = re.fullmatch(r"(\w+)-(\w+)", item.strip())
        if match is None:
            raise OptionError(
                f"{item.strip()!r} is not a language pair. Write pairs like en-de,en-fr, and a "
                "region with an underscore: en-zh_CN."
            )
        pairs.append(Pair(*match.groups()))
    return list(dict.fromkeys(pairs))
