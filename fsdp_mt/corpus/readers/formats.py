"""The table of file formats that hold several languages in one file.

To add one, write a module with a `records.Reader` in a subfolder, and give it a row in FORMATS.
`preview`, `prepare`, their help and their messages all go by this table.
"""

import importlib.util
import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.compression import without_compression
from fsdp_mt.corpus.readers.records import Reader
from fsdp_mt.corpus.text import start_of
from fsdp_mt.errors import OptionError


@dataclass(frozen=True)
class FileFormat:
    name: str  # as the help and messages call it
    reader: str  # MODULE:FUNCTION below this folder
    suffixes: tuple[str, ...]  # in lower case, without that of any compression
    starts: tuple[
        str, ...
    ] = ()  # how its text begins, spaces aside, for a file with another suffix
    root: str | None = None  # the outermost element of a format in XML
    has_fields: bool = False  # named ones in each record, so that a file may hold one language
    needs: tuple[str, str] | None = None  # a library that is optional, and the extra that has it

    def load_reader(self) -> Reader:
        """Only when it is needed, so that `--help` and `doctor` work without its libraries."""
        if self.needs and not importlib.util.find_spec(self.needs[0]):
            library, extra = self.needs
            raise OptionError(
                f"Reading {self.name} files needs {library}. Install it with "
                f"`pip install {library}`, or as fsdp-mt's extra [{extra}]."
            )
        return pkgutil.resolve_name(f"{__package__}.{self.reader}")


_TSV = FileFormat("TSV", "tabular.tables:read_table", (".tsv",))
FORMATS = (
    _TSV,
    FileFormat("CSV", "tabular.tables:read_table", (".csv",)),
    FileFormat(
        "JSON",
        "tabular.json_documents:read_json",
        (".jsonl", ".ndjson", ".json"),
        starts=('{"', '[{"'),
        has_fields=True,
    ),
    FileFormat(
        "Parquet",
        "tabular.parquet:read_parquet",
        (".parquet", ".pq"),
        starts=("PAR1\x15",),
        has_fields=True,
        needs=("pyarrow", "parquet"),
    ),
    FileFormat(
        "Excel", "tabular.workbooks:read_workbook", (".xlsx", ".xlsm"), needs=("openpyxl", "xlsx")
    ),
    FileFormat("TMX", "exchange.tmx:read_tmx", (".tmx",), ("<?xml", "<!DOCTYPE"), root="tmx"),
    FileFormat(
        "XLIFF",
        "exchange.xliff:read_xliff",
        (".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"),
        root="xliff",
    ),
    FileFormat("WMT XML", "exchange.wmt_xml:read_wmt_xml", (), root="dataset"),
    FileFormat("PO", "exchange.po:read_po", (".po",), starts=('msgid "',)),
)

_FIRST_TAG = re.compile(r"<(?:[\w.-]+:)?([\w.-]+)[\s>/]")


def format_names() -> str:
    """All of them, as in "TSV, CSV or TMX"."""
    *others, last = (each.name for each in FORMATS)
    return f"{', '.join(others)} or {last}"


def format_by_suffix(path: Path) -> FileFormat | None:
    suffix = without_compression(path).suffix.lower()
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def format_by_root(path: Path) -> FileFormat | None:
    start = re.sub(r"(?s)<!--.*?(?:-->|\Z)", "", start_of(path)).lstrip()
    tag = _FIRST_TAG.search(start) if start.startswith("<") else None
    return next((each for each in FORMATS if tag and each.root == tag[1]), None)


def format_by_start(path: Path) -> FileFormat:
    """Tables can start with anything, so a file that no other format claims is one."""
    start = "".join(start_of(path).split())
    claims = (f for f in FORMATS for text in f.starts if start.startswith("".join(text.split())))
    return format_by_root(path) or next(claims, _TSV)
