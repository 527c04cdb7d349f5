"""Gives the cells of an Excel workbook as text."""

import contextlib
import datetime
import functools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import openpyxl
from lxml import etree
from openpyxl.utils.escape import unescape

from fsdp_mt.corpus.compression import check_growth
from fsdp_mt.corpus.readers.tabular.cells import Row
from fsdp_mt.errors import DataError

LARGEST = 1 << 30  # bytes when unpacked. openpyxl holds all the distinct texts in memory

_MOST_ROWS = 1 << 20  # Excel's own limit
_AS_CSV = "Save its sheets as CSV, and give those."


class Uncalculated(str):
    """A formula whose result isn't in the file."""


class ErrorValue(str):
    """Like #N/A."""


class Workbook:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        with self._reported():
            self._check_parts()
            self._formulas = self._load(data_only=False)

    def titles(self, visible: bool) -> list[str]:
        sheets = self._formulas.worksheets
        return [sheet.title for sheet in sheets if (sheet.sheet_state == "visible") == visible]

    def rows(self, title: str) -> Iterator[Row]:
        """Those that aren't blank, up to their last cell with text."""
        rows = self._all_rows(title)
        while True:
            with self._reported():
                row = next(rows, None)
            if row is None:
                return
            yield row

    def _all_rows(self, title: str) -> Iterator[Row]:
        results = None  # a second pass over the sheet, begun at its first formula
        for number, cells in _numbered(self._formulas[title]):
            if number > _MOST_ROWS:
                raise ValueError(f"{title} has more than Excel's {_MOST_ROWS:,} rows")
            saved = cells
            if any(cell.data_type == "f" for cell in cells):
                results = results or _numbered(self._results[title])
                saved = next(row for other, row in results if other == number)
            texts = list(map(_text, cells, saved))
            while texts and not texts[-1]:
                texts.pop()
            if texts:
                yield number, texts

    @functools.cached_property
    def _results(self) -> Any:
        """openpyxl gives either formulas or results, and a missing result as an empty cell."""
        return self._load(data_only=True)

    def _load(self, data_only: bool) -> Any:
        return openpyxl.load_workbook(
            self._file, read_only=True, data_only=data_only, keep_links=False
        )

    def _check_parts(self) -> None:
        if not zipfile.is_zipfile(self._file):
            raise ValueError("it is cut short, has a password, or is in another format")
        with zipfile.ZipFile(self._file) as parts:
            unpacked = sum(part.file_size for part in parts.infolist())
            check_growth(self._path, self._file.seek(0, 2), unpacked, _AS_CSV)
            if unpacked > LARGEST:
                raise DataError(
                    f"{self._path} unpacks to more than {LARGEST:,} bytes, the limit for a "
                    f"workbook. {_AS_CSV}"
                )
            for part in parts.infolist():
                with parts.open(part) as content:
                    if _has_doctype(content):
                        raise ValueError(f"{part.filename} has a DOCTYPE, which may hold entities")

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        """openpyxl has no error of its own for a damaged file, and warns of unknown styles."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except DataError:
            raise
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
            raise DataError(
                f"Can't read {self._path} as an Excel workbook: {cause or 'it is damaged'}."
            ) from error


def _has_doctype(part: IO[bytes]) -> bool:
    with contextlib.suppress(etree.XMLSyntaxError):  # an image, say
        for _, root in etree.iterparse(part, ["start"], resolve_entities=False, no_network=True):
            return bool(root.getroottree().docinfo.doctype)
    return False


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the sheet off
    return enumerate(sheet.iter_rows(), 1)


def _text(cell: Any, saved: Any) -> str:
    value = saved.value
    if value is None:
        is_missing = cell.data_type == "f" and saved.data_type != "str"
        return (
            Uncalculated(cell.value if isinstance(cell.value, str) else "=") if is_missing else ""
        )
    if saved.data_type == "e":
        return ErrorValue(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return unescape(str(value)).strip(" \t")  # Excel writes a carriage return as _x000D_
