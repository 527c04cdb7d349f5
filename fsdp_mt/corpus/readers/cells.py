"""Splits the lines of a table into cells."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsdp_mt.corpus.readers.columns import Layout
from fsdp_mt.corpus.text import LONGEST_LINE, error_at

Row = tuple[int, list[str]]  # its first line, and its cells

_SAMPLE_LINES = 1000
_ENOUGH_CELLS = 6  # that a habit of quoting is no accident
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_QUOTED_CELL = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\n])")


def split_rows(lines: Iterable[str], delimiter: str, path: Path, layout: Layout) -> Iterator[Row]:
    """The rows that aren't blank, without the spaces around their cells."""
    for number, cells in _split(iter(lines), delimiter, path, layout):
        cells = [cell.strip(" \t") for cell in cells]
        if any(cells):
            yield number, cells


def _split(lines: Iterator[str], delimiter: str, path: Path, layout: Layout) -> Iterator[Row]:
    width = 0
    for number, line in enumerate(lines, 1):
        if '"' in line and layout.quotes != "literal":
            sample = [line, *itertools.islice(lines, _SAMPLE_LINES)]
            rest = itertools.chain(sample, lines)
            is_quoted = layout.quotes or delimiter != "\t" or _is_quoted_tsv(sample, width)
            if is_quoted is None and "\t" in line:
                layout.warn(
                    f"The quotes in line {number:,} of {path} are read as text. If they only "
                    "enclose cells, give --quotes csv."
                )
            if is_quoted:
                yield from _split_quoted(rest, delimiter, number, path)
            else:
                yield from enumerate((line.split(delimiter) for line in rest), number)
            return
        cells = line.split(delimiter)
        width = len(cells) if len(cells) > 1 else width
        yield number, cells


def _split_quoted(lines: Iterator[str], delimiter: str, first: int, path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise error_at(
            path,
            number,
            f"has a quote that doesn't enclose a whole cell ({error}). Put the cell in quotes and "
            "double those inside it, or give --quotes literal if all quotes are text.",
        ) from None


def _is_quoted_tsv(lines: list[str], width_before: int) -> bool | None:
    """Whether a spreadsheet or a CSV library wrote the lines, or None if they don't show it."""
    rows = [line.split("\t") for line in lines if line.strip()]
    cells = [cell.strip(" ") for row in rows for cell in row]
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED.fullmatch, quoted)):
        # These quotes are strays, unless they enclose tabs or line breaks that make rows ragged.
        is_ragged = len({width_before, *map(len, rows)} - {0}) > 1
        rest = _QUOTED_CELL.sub("", "\n".join(lines))
        if len(lines) > _SAMPLE_LINES:  # the sample may end inside a cell
            rest = re.sub(r'(?<![^\t\n])"(?:[^"]|"")*\Z', "", rest)
        return is_ragged and '"' not in rest
    bare = [cell for cell in cells if '"' not in cell]
    if any('""' in cell[1:-1] for cell in quoted):
        return True
    is_habit = len(quoted) >= _ENOUGH_CELLS
    if (is_habit or not width_before) and not any(re.search(r"[^\W\d]", cell) for cell in bare):
        return True  # all text is quoted
    if is_habit and all("," in cell for cell in quoted) and not any("," in cell for cell in bare):
        return True  # Excel quotes commas even here
    return None
