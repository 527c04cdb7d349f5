"""Splits the lines of a table into cells."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.text import LONGEST_LINE, error_at

Row = tuple[int, list[str]]  # its first line, and its cells

_SAMPLE_LINES = 1000
_ENOUGH_CELLS = 6  # that a habit of quoting is no accident
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_QUOTED_CELL = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\n])")


def split_rows(
    lines: Iterable[str], delimiter: str, path: Path, options: ReadOptions
) -> Iterator[Row]:
    """The rows that aren't blank, without the spaces around their cells."""
    for number, cells in _split(iter(lines), delimiter, path, options):
        cells = [cell.strip(" \t") for cell in cells]
        if any(cells):
            yield number, cells


def _split(lines: Iterator[str], delimiter: str, path: Path, options: ReadOptions) -> Iterator[Row]:
    """What quotes mean is decided once, at the first of them."""
    width = 0
    for number, line in enumerate(lines, 1):
        if '"' in line and options.quotes != "literal":
            break
        cells = line.split(delimiter)
        width = len(cells) if len(cells) > 1 else width
        yield number, cells
    else:
        return

    sample = [line, *itertools.islice(lines, _SAMPLE_LINES)]
    rest = itertools.chain(sample, lines)
    if options.quotes == "csv" or delimiter != "\t":
        are_enclosing = True
    elif _has_quotes_within_cells(sample):
        are_enclosing = _quotes_explain_uneven_rows(sample, width)
    else:
        are_enclosing = _is_quoted_by_habit(sample, from_first_row=not width)
        if not are_enclosing and "\t" in line:
            options.warn(
                f"The quotes in line {number:,} of {path} are read as text. If they only enclose "
                "cells, give --quotes csv."
            )
    if are_enclosing:
        yield from _split_quoted(rest, delimiter, number, path)
    else:
        yield from enumerate((line.split(delimiter) for line in rest), number)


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


def _tsv_cells(lines: list[str]) -> list[str]:
    return [cell.strip(" ") for line in lines for cell in line.split("\t")]


def _has_quotes_within_cells(lines: list[str]) -> bool:
    return any('"' in cell and not _QUOTED.fullmatch(cell) for cell in _tsv_cells(lines))


def _quotes_explain_uneven_rows(lines: list[str], width_before: int) -> bool:
    """Whether they enclose tabs or line breaks. If not, they are text."""
    widths = {line.count("\t") + 1 for line in lines if line.strip()} | {width_before}
    rest = _QUOTED_CELL.sub("", "\n".join(lines))
    if len(lines) > _SAMPLE_LINES:  # the sample may end inside a cell
        rest = re.sub(r'(?<![^\t\n])"(?:[^"]|"")*\Z', "", rest)
    return len(widths - {0}) > 1 and '"' not in rest


def _is_quoted_by_habit(lines: list[str], from_first_row: bool) -> bool:
    """Whether a spreadsheet or a CSV library put the quotes around these cells."""
    cells = _tsv_cells(lines)
    quoted = [cell[1:-1] for cell in cells if '"' in cell]
    bare = "\t".join(cell for cell in cells if '"' not in cell)
    is_often = len(quoted) >= _ENOUGH_CELLS
    doubles_quotes = any('""' in text for text in quoted)
    quotes_all_text = (is_often or from_first_row) and not re.search(r"[^\W\d]", bare)
    quotes_commas = is_often and "," not in bare and all("," in text for text in quoted)  # Excel
    return doubles_quotes or quotes_all_text or quotes_commas
