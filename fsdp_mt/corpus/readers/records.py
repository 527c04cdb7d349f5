"""Picks one direction out of a file whose records hold several languages."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsdp_mt.corpus.languages import AmbiguousLabels, find_pair
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.text import LONGEST_LINE, NOT_TEXT, Place, error_at, in_words

Labels = tuple[str, ...]
Record = tuple[Place, Labels, Sequence[object]]  # its place, its labels, and their values

# A reader yields every record of a file, with labels as the file has them, like "EN-us" or "id".
# If users may name them freely, it passes them through `options.relabel`, which applies --columns.
# A value is text, or None for an empty sentence. This module matches the labels with languages and
# checks the values. A file is read several times, and may be left unfinished.
Reader = Callable[[Path, ReadOptions], Iterator[Record]]

LONGEST_RECORD = 10 * LONGEST_LINE  # characters, for formats whose records span lines
UNTRANSLATED = "untranslated text"  # the label of a translation that is missing or not to be used

_ROW_NUMBERS = ("id", "no", "nr")  # these are the codes of languages too


@dataclass(frozen=True)
class RecordFile:
    path: Path
    pair: Pair
    read: Reader
    options: ReadOptions = field(compare=False)

    @property
    def files(self) -> tuple[Path]:
        return (self.path,)

    def reversed(self) -> "RecordFile":
        return replace(self, pair=self.pair.reversed())

    def __iter__(self) -> Iterator[tuple[str, str]]:
        lacking = 0
        first_lacking: Place = 0
        wanted = tuple(self.options.pairs)
        for record in self.read(self.path, self.options):
            if found := _positions(self.path, record, self.pair, wanted):
                source = text_at(self.path, record, found[0])
                target = text_at(self.path, record, found[1])
                if source or target:
                    yield source, target
            else:
                lacking, first_lacking = lacking + 1, first_lacking or record[0]
        if lacking:
            self.warn_of_lacking(lacking, first_lacking)

    def positions(self, record: Record) -> tuple[int, int] | None:
        """Those of its source and its target, in all records with the labels of this one."""
        return _positions(self.path, record, self.pair, tuple(self.options.pairs))

    def warn_of_lacking(self, count: int, first: Place) -> None:
        self.options.warn(
            f"Records of {self.path} that lack {' or '.join(sorted(self.pair))} are left out: "
            f"{count:,}, the first in {in_words(first)}."
        )


def text_at(path: Path, record: Record, position: int) -> str:
    """One value, as one line."""
    place, labels, values = record
    if position >= len(values):
        problem = f"ends before its {labels[position]} cell. Is a separator missing?"
    elif (value := values[position]) is None:
        return ""
    elif not isinstance(value, str):
        problem = f"has a {type(value).__name__} for {labels[position]}, where text is needed."
    elif len(value) > LONGEST_LINE:
        problem = f"has text that is longer than the limit of {LONGEST_LINE:,} characters."
    elif value.isprintable():
        return value
    elif bad := NOT_TEXT.search(value):  # JSON's escapes can spell these
        problem = f"has U+{ord(bad[0]):04X} in its {labels[position]}, which is not text."
    else:
        return " ".join(filter(None, re.split(r"[\r\n]", value)))
    raise error_at(path, place, problem)


def directions_in(path: Path, read: Reader, options: ReadOptions) -> tuple[set[Pair], list[str]]:
    """The wanted directions that the file has, and the labels that were met in the search."""
    served: set[Pair] = set()
    seen: dict[Labels, None] = {}
    for record in read(path, options):
        if record[1] not in seen:
            seen[record[1]] = None
            for pair in options.pairs:
                found = _positions(path, record, pair, tuple(options.pairs))
                if found and not any(_is_row_number(record, position) for position in found):
                    served.add(pair)
            if len(served) == len(options.pairs):
                break
    return served, list(dict.fromkeys(label for labels in seen for label in labels if label))


def _is_row_number(record: Record, position: int) -> bool:
    _, labels, values = record
    if labels[position].lower() not in _ROW_NUMBERS or position >= len(values):
        return False
    return re.fullmatch(r"[\w.:-]*\d[\w-]*", str(values[position])[:100]) is not None


_find_pair = functools.lru_cache(1024)(find_pair)


def _positions(
    path: Path, record: Record, pair: Pair, wanted: tuple[Pair, ...]
) -> tuple[int, int] | None:
    try:
        return _find_pair(record[1], pair, wanted)
    except AmbiguousLabels as error:
        raise error_at(path, record[0], str(error)) from None
