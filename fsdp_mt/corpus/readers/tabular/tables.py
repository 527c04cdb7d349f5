"""TSV and CSV: finds the delimiter, the header and the languages of the columns.

A header that names the languages settles all three. The other rules are for tables without one.
"""

import contextlib
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from fsdp_mt.corpus.compression import without_compression
from fsdp_mt.corpus.languages import is_language
from fsdp_mt.corpus.readers.read_options import ReadOptions, roles_in
from fsdp_mt.corpus.readers.records import Labels, Record
from fsdp_mt.corpus.readers.tabular.cells import Row, split_rows
from fsdp_mt.corpus.text import error_at, read_lines
from fsdp_mt.errors import DataError

SAMPLE_ROWS = 200
_HEADER_WITHIN = 20  # rows
_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_NUMBER_OR_URL = re.compile(r"[-+\d.,:/ e]*\d%?|https?://\S+|")


def read_table(path: Path, options: ReadOptions) -> Iterator[Record]:
    lines = read_lines(path)
    start = list(itertools.islice(lines, SAMPLE_ROWS))
    if start and re.fullmatch(r"sep=.", start[0]):  # Excel's hint
        delimiter, start[0] = start[0][-1], ""
    else:
        delimiter = _delimiter(start, path, options)
    rows = split_rows(itertools.chain(start, lines), delimiter, path, options)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return

    header, labels, sample = label_columns(sample, path, options)
    width, usual_width = len(labels), _usual_width(sample)
    for line, cells in itertools.chain(sample, rows):
        # Extra cells that are empty can still be the last columns, pushed out by a stray delimiter.
        if len(cells) > width and (any(cells[width:]) or (width > 2 and len(cells) != usual_width)):
            raise error_at(
                path,
                line,
                f"has {len(cells)} cells, but the table has {width} columns. Put quotes around "
                f"text that contains {_DELIMITERS.get(delimiter, delimiter)}.",
            )
        if cells != header:  # files that were joined with cat repeat it
            yield line, labels, cells


def label_columns(
    sample: list[Row], path: Path, options: ReadOptions
) -> tuple[list[str] | None, Labels, list[Row]]:
    """From a table's first rows: its header if any, its columns' labels, and the rows of data."""
    header, rows = _take_header(sample, path, options)
    if header:
        return header, options.relabel(header, path), rows
    return None, _unheaded(rows, _usual_width(rows), path, options), rows


def _usual_width(rows: list[Row]) -> int:
    return statistics.mode(len(cells) for _, cells in rows) if rows else 0


def _delimiter(lines: list[str], path: Path, options: ReadOptions) -> str:
    """The one that reveals a header. Without one, only a CSV file has a choice."""
    samples: dict[str, list[Row]] = {delimiter: [] for delimiter in _DELIMITERS}
    for delimiter, rows in samples.items():
        with contextlib.suppress(DataError):  # a wrong delimiter, or a sample that ends in a cell
            rows.extend(split_rows(lines, delimiter, path, options))
        if find_header(rows, path, options) is not None:
            return delimiter
    if without_compression(path).suffix.lower() != ".csv":
        return "\t"

    def even_rows(delimiter: str) -> int:
        widths = [len(cells) for _, cells in samples[delimiter] if len(cells) > 1]
        return widths.count(statistics.mode(widths)) if widths else 0

    best, second = sorted(_DELIMITERS, key=even_rows, reverse=True)[:2]
    if best != "\t" and even_rows(best) == even_rows(second) > 0:
        raise error_at(
            path,
            samples[best][0][0],
            f"and those after it split as well at {_DELIMITERS[best]} as at {_DELIMITERS[second]}. "
            f"Add a header, like {second.join(options.pairs[0])}.",
        )
    return best if even_rows(best) else ","


def _take_header(
    rows: list[Row], path: Path, options: ReadOptions
) -> tuple[list[str] | None, list[Row]]:
    """The header if there is one, and the rows of data. Titles above them are left out."""
    if (position := find_header(rows, path, options)) is not None:
        line, header = rows[position]
        if any(map(_has_two_cells, rows[:position])):
            options.warn(f"The header of {path} is in line {line}. The rows above it are left out.")
        return header, rows[position + 1 :]
    if _is_title(rows[0]) and any(map(_has_two_cells, rows)):
        rows = list(itertools.dropwhile(_is_title, rows))
        options.warn(f"What is above line {rows[0][0]} of {path} is left out, as a title.")
    return None, rows


def _is_title(row: Row) -> bool:
    return not any(row[1][1:])


def _has_two_cells(row: Row) -> bool:
    return sum(map(bool, row[1])) > 1


def find_header(rows: list[Row], path: Path, options: ReadOptions) -> int | None:
    """The first row that names two wanted languages or, above all data, any two languages."""
    for position, (_, cells) in enumerate(rows[:_HEADER_WITHIN]):
        labels = options.relabel(cells, path)
        wanted = [column for column, label in enumerate(labels) if options.wants(label)]
        if len(wanted) > 1:
            below = next((other for _, other in rows[position:] if other != cells), [])
            is_data = all(cells[c : c + 1] == below[c : c + 1] for c in wanted)  # en,de,Hi,Hallo
            return None if is_data else position
        is_first = not any(map(_has_two_cells, rows[:position]))
        # Short words, like "to" and "zu", are codes too. --columns overrules them.
        has_codes = len(set(filter(is_language, labels))) > 1 and (wanted or not options.columns)
        if roles_in(cells) or (is_first and has_codes):
            return position
    return None


def _unheaded(rows: list[Row], width: int, path: Path, options: ReadOptions) -> Labels:
    """The language of each column in a table without a header, or "" for other columns."""
    (line, first), (source, target) = rows[0], options.pairs[0]
    if options.columns:
        for column in options.columns.values():
            if not column.isdecimal() or int(column) > width:
                raise error_at(path, line, f"has no column {column}, which --columns names.")
        languages = {int(column) - 1: language for language, column in options.columns.items()}
        return tuple(languages.get(column, "") for column in range(width))

    columns = zip(*(cells for _, cells in rows if len(cells) == width), strict=True)
    texts = [
        number
        for number, cells in enumerate(columns)
        if width == 2 or not all(_NUMBER_OR_URL.fullmatch(cell[:200]) for cell in cells)
    ]
    if len(texts) < 2:
        raise error_at(
            path,
            line,
            "doesn't start a table with two columns of text. Without a header, only a .csv file is "
            f"split at anything but tabs. Give parallel text as {source}=FILE,{target}=FILE.",
        )
    if sum(map(options.wants, first)) == 1:
        raise error_at(
            path,
            line,
            f"looks like a header, but names only one language: {', '.join(first)[:200]}. Give "
            f"the columns' names as --columns {source}=NAME,{target}=NAME.",
        )
    order = len(texts) == 2 and options.order(path, f"columns {texts[0] + 1} and {texts[1] + 1}")
    if not order:
        raise error_at(
            path,
            line,
            f"is no header that names the languages of its {len(texts)} columns of text. Add one, "
            "or give their numbers or names, like "
            f"--columns {source}={texts[0] + 1},{target}={texts[1] + 1}.",
        )
    languages = dict(zip(texts, order, strict=True))
    return tuple(languages.get(column, "") for column in range(width))
