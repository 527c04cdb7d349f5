"""Parallel text: one file for each language, and one line, segment or record for each pair."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.compression import is_file, without_packing
from fsdp_mt.corpus.languages import AmbiguousLabels, find_pair
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.listing import files_with_stem, only_file
from fsdp_mt.corpus.readers.numbered_texts import has_text_field, pair_texts, read_texts
from fsdp_mt.corpus.text import read_lines, start_of
from fsdp_mt.errors import DataError, OptionError

_SGML_WITHIN = 20  # lines
_SGML_TAG = re.compile(r"(?i)<(?:srcset|refset|tstset|mteval)[\s>]|<seg\s+id\s*=")


@dataclass(frozen=True)
class ParallelText:
    files: tuple[Path, Path]  # source, target

    def __iter__(self) -> Iterator[tuple[str, str]]:
        if all(map(has_text_field, self.files)):
            return pair_texts(self.files)
        if all(map(is_sgml, self.files)):
            from fsdp_mt.corpus.readers.sgml import pair_segments  # `doctor` must run without lxml

            return pair_segments(self.files)
        return self._by_position()

    def _by_position(self) -> Iterator[tuple[str, str]]:
        for source, target in itertools.zip_longest(*map(read_sentences, self.files)):
            if source is not None and target is not None:
                yield source, target
            elif (source or target or "").strip():  # blank lines at the end of one file are no harm
                counts = [sum(1 for _ in read_sentences(path)) for path in self.files]
                units = ["segments" if is_sgml(path) else "lines" for path in self.files]
                raise DataError(
                    f"{self.files[1]} has {counts[1]:,} {units[1]} but {self.files[0]} has "
                    f"{counts[0]:,}{'' if units[0] == units[1] else f' {units[0]}'}. "
                    "Parallel files need one line per pair."
                )

    def reversed(self) -> "ParallelText":
        return ParallelText(self.files[::-1])


def is_sgml(path: Path) -> bool:
    """By its content, because these files are also called NAME.xml, or just NAME.en."""
    start = "\n".join(re.split(r"\r\n?|\n", start_of(path))[:_SGML_WITHIN]).lstrip()
    return start.startswith("<") and _SGML_TAG.search(start) is not None


def read_sentences(path: Path) -> Iterator[str]:
    if has_text_field(path):
        return read_texts(path)
    if not is_sgml(path):
        return read_lines(path)
    from fsdp_mt.corpus.readers.sgml import read_segments

    return (text for _, text in read_segments(path).values())


def named_files(text: str) -> dict[str, Path] | None:
    """The files of a PATH like en=FILE,de=FILE by language, or None for any other PATH."""
    items = re.split(r",(?=[\w-]+=)", text)
    if len(items) < 2 or not re.match(r"[\w-]+=", text):
        return None
    files = {name: Path(path).expanduser() for name, path in (i.split("=", 1) for i in items)}
    if len(files) < len(items):
        raise OptionError(f"{text} names a language twice. Give each corpus as a PATH of its own.")
    for path in files.values():
        if not is_file(path):
            raise DataError(f"{path} is not a file. Check the path.")
    return files


def among_files(
    files: Mapping[str, Path], pair: Pair, wanted: Sequence[Pair], place: str
) -> ParallelText | None:
    """The pair's two files, out of some that are labelled by language."""
    try:
        found = find_pair(list(files), pair, wanted)
    except AmbiguousLabels as error:
        raise DataError(f"{place} {error}") from None
    paths = list(files.values())
    return ParallelText((only_file(paths[found[0]]), only_file(paths[found[1]]))) if found else None


def at_prefix(prefix: Path, pair: Pair, wanted: Sequence[Pair]) -> ParallelText | None:
    """PREFIX.PAIR.LANG, in either direction, or else PREFIX.LANG."""
    named_for = prefix.suffix[1:].split("-")
    if len(named_for) == 2 and pair.source in named_for and set(named_for) != set(pair):
        return None  # train.en-de.en is not the English of en-fr
    for stem in (f"{prefix}.{pair}", f"{prefix}.{pair.reversed()}", str(prefix)):
        # In reverse order, so that a plain file wins over its compressed copy.
        paths = sorted(files_with_stem(Path(stem)), reverse=True)
        files = {str(without_packing(path))[len(stem) + 1 :]: path for path in paths}
        files = {label: path for label, path in files.items() if not pair.is_named(label)}
        if corpus := among_files(files, pair, wanted, f"The prefix {stem}"):
            return corpus
    return None
