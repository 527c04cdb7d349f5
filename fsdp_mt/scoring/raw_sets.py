"""Test sets from raw files, unfiltered, with any number of references."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsdp_mt.corpus.compression import is_file
from fsdp_mt.corpus.languages import fits
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.formats import format_by_root, format_by_suffix
from fsdp_mt.corpus.readers.numbered_texts import has_text_field
from fsdp_mt.corpus.readers.parallel_text import read_sentences
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.errors import DataError, OptionError
from fsdp_mt.scoring.references import EvalSet


def raw_sets(
    path: str, options: ReadOptions, files: Sequence[str] = (), columns: Sequence[str] = ()
) -> dict[Pair, EvalSet]:
    """Each direction's text at a PATH that `preview` reads.

    Args:
        files: further references, each like FILE, de=FILE or en-de=FILE.
        columns: further references within `path`, each like COLUMN, de=COLUMN or en-de=COLUMN.
    """
    sets = _read(path, options)
    for text in files:
        pairs, file = _owners("--ref", text, options.pairs)
        for pair in pairs:
            lines = _from_file(Path(file).expanduser(), pair, sets[pair], options)
            sets[pair].references.append(lines)
    for text in columns:
        pairs, column = _owners("--ref-column", text, options.pairs)
        for pair in pairs:
            sets[pair].references.append(_from_column(path, column, pair, sets[pair], options))
    return sets


def _read(path: str, options: ReadOptions) -> dict[Pair, EvalSet]:
    sets = {}
    for pair, corpora in find_corpora([path], options).items():
        rows = list(itertools.chain.from_iterable(corpora))
        for side, language in enumerate(pair):
            if not any(row[side].strip() for row in rows):
                raise DataError(
                    f"{path} has no text in {language} for {pair}, so nothing can be scored. See "
                    "what is read with `fsdp-mt preview`."
                )
        sets[pair] = EvalSet.of(rows)
    return sets


def _owners(flag: str, text: str, pairs: Sequence[Pair]) -> tuple[list[Pair], str]:
    """The directions that a flag's value is for, and the value without its label."""
    match = re.fullmatch(r"([\w-]+)=(.+)", text)
    if not match:
        if len(pairs) > 1:
            raise OptionError(
                f"{flag} {text} could be for any of {len(pairs):,} directions. Name its language "
                f"or its direction: {flag} {pairs[0].target}={text}, or {flag} {pairs[0]}={text}."
            )
        return list(pairs), text
    label, value = match.groups()
    if named := [pair for pair in pairs if label in (str(pair), pair.target)]:
        return named, value
    fitting = [pair for pair in pairs if fits(label, pair.target)]
    if len({pair.target for pair in fitting}) != 1:
        targets = ", ".join(dict.fromkeys(pair.target for pair in pairs))
        raise OptionError(
            f"{flag} {text} is for {label}, which is not one of the directions or target "
            f"languages of --pairs. The targets are {targets}."
        )
    return fitting, value


def _from_file(path: Path, pair: Pair, test: EvalSet, options: ReadOptions) -> list[str]:
    if not is_file(path):
        raise DataError(f"--ref {path} is not a file. Check the path.")
    name = f"--ref {path}"
    if (format_by_suffix(path) or format_by_root(path)) and not has_text_field(path):
        return _aligned(name, pair, test, _read(str(path), replace(options, pairs=[pair]))[pair])
    lines = list(read_sentences(path))
    while len(lines) > len(test.sources) and not lines[-1].strip():
        lines.pop()
    _check_count(name, pair, test, len(lines))
    return lines


def _from_column(
    path: str, column: str, pair: Pair, test: EvalSet, options: ReadOptions
) -> list[str]:
    name = f"--ref-column {column}"
    columns = {**options.columns, pair.target: column}
    if column.lower() != pair.target.lower() and not re.fullmatch(r"\d+|ref:.*", column):
        # A header's column that is named for the language would compete with the chosen one.
        columns[f"{pair.target} (the first reference)"] = pair.target
    try:
        other = _read(path, replace(options, pairs=[pair], columns=columns))[pair]
    except (DataError, OptionError) as error:
        raise DataError(f"{name} can't be read. {error}") from None
    lines = _aligned(name, pair, test, other)
    if lines in test.references:
        raise DataError(
            f"{name} gives a reference that {pair} has already. Check that {path} has such a "
            "column, or give a file of references with --ref."
        )
    return lines


def _aligned(name: str, pair: Pair, test: EvalSet, other: EvalSet) -> list[str]:
    """The references of a corpus that must have the test set's sources."""
    _check_count(name, pair, test, len(other.sources))
    for number, (own, found) in enumerate(zip(test.sources, other.sources, strict=True), 1):
        if own.split() != found.split():
            raise DataError(
                f"Sentence {number:,} of {name} translates {found[:80]!r}, but that of --test is "
                f"{own[:80]!r}. References need the same sources in the same order."
            )
    return other.references[0]


def _check_count(name: str, pair: Pair, test: EvalSet, count: int) -> None:
    if count != len(test.sources):
        raise DataError(
            f"{name} has {count:,} sentences, but --test has {len(test.sources):,} for {pair}. "
            "Each reference needs one sentence for each source, in the same order."
        )
