"""Excel workbooks: each sheet is a table, and follows the rules for TSV and CSV."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from fsdp_mt.corpus.compression import open_seekable
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Record
from fsdp_mt.corpus.readers.tabular.cells import Row
from fsdp_mt.corpus.readers.tabular.sheet_cells import ErrorValue, Uncalculated, Workbook
from fsdp_mt.corpus.readers.tabular.tables import SAMPLE_ROWS, find_header, label_columns
from fsdp_mt.corpus.text import error_at
from fsdp_mt.errors import DataError


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Record]:
    with open_seekable(path) as file:
        book = Workbook(file, path)
        if hidden := book.titles(visible=False):
            options.warn(f"The hidden sheets of {path} are left out: {', '.join(hidden)}.")
        for title in _tables(book, path, options):
            yield from _read_sheet(book.rows(title), title, path, options)


def _tables(book: Workbook, path: Path, options: ReadOptions) -> list[str]:
    """The sheets with a header that names languages. If none has, those with two columns."""
    filled, wide, headed = [], [], []
    for title in book.titles(visible=True):
        if sample := _sample(book.rows(title)):
            filled.append(title)
            if any(sum(map(bool, cells)) > 1 for _, cells in sample):
                wide.append(title)
            if find_header(sample, _sheet_path(path, title), options) is not None:
                headed.append(title)
    chosen = headed or wide
    if filled and not chosen:
        raise DataError(f"No sheet of {path} has two columns. Each language needs one.")
    if others := [title for title in filled if title not in chosen]:
        lack = "no header that names their languages" if headed else "only one column"
        options.warn(f"Sheets of {path} with {lack} are left out: {', '.join(others)}.")
    return chosen


def _read_sheet(
    rows: Iterator[Row], title: str, path: Path, options: ReadOptions
) -> Iterator[Record]:
    header, labels, sample = label_columns(_sample(rows), _sheet_path(path, title), options)
    wanted = [column for column, label in enumerate(labels) if options.wants(label)]
    errors = []
    for number, cells in itertools.chain(sample, rows):
        place, cells = f"row {number:,} of sheet {title!r}", _padded(cells, len(labels))
        for column in wanted:
            if isinstance(cells[column], Uncalculated):
                raise error_at(
                    path,
                    place,
                    f"has the formula {cells[column][:100]}, but not its result. Open the workbook "
                    "in a spreadsheet program and save it, or store the cell as text.",
                )
            if isinstance(cells[column], ErrorValue):
                errors.append(f"{cells[column]} in {place}")
                cells[column] = ""
        if cells != header:
            yield place, labels, cells
    if errors:
        options.warn(
            f"Cells of {path} with an error are read as empty: {len(errors):,}, the first "
            f"{errors[0]}."
        )


def _sample(rows: Iterator[Row]) -> list[Row]:
    """The first rows, all as wide as the widest."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    width = max((len(cells) for _, cells in sample), default=0)
    return [(number, _padded(cells, width)) for number, cells in sample]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _sheet_path(path: Path, title: str) -> Path:
    """For messages, and for languages in the name of the file or the sheet."""
    return path.parent / f"{path.name}[{title}]"
