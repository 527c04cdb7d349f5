"""The table of file formats that hold several languages in one file.

To add one, write a module with a `records.Reader` in a subfolder, and give it a row in FORMATS.
`preview`, `prepare`, their help and their messages all go by this table.
"""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.compression import open_bytes, without_compression
from fsdp_mt.corpus.readers.records import Reader
from fsdp_mt.corpus.text import marked_encoding


@dataclass(frozen=True)
class FileFormat:
    name: str  # as the help and messages call it
    reader: str  # MODULE:FUNCTION below this folder
    suffixes: tuple[str, ...]  # in lower case, without that of any compression
    starts: tuple[str, ...] = ()  # how its text begins, for a file with some other suffix

    def load_reader(self) -> Reader:
        """Only when it is needed, so that `--help` and `doctor` work without its libraries."""
        return pkgutil.resolve_name(f"{__package__}.{self.reader}")


_TSV = FileFormat("TSV", "tabular.tables:read_table", (".tsv",))
FORMATS = (
    _TSV,
    FileFormat("CSV", "tabular.tables:read_table", (".csv",)),
    FileFormat(
        "JSON Lines", "tabular.jsonl:read_jsonl", (".jsonl", ".ndjson", ".json"), starts=('{"',)
    ),
    FileFormat("TMX", "exchange.tmx:read_tmx", (".tmx",), starts=("<?xml", "<!DOCTYPE", "<tmx")),
)


def format_names() -> str:
    """All of them, as in "TSV, CSV or TMX"."""
    *others, last = (each.name for each in FORMATS)
    return f"{', '.join(others)} or {last}"


def reader_by_suffix(path: Path) -> Reader | None:
    suffix = without_compression(path).suffix.lower()
    return next((each.load_reader() for each in FORMATS if suffix in each.suffixes), None)


def reader_by_start(path: Path) -> Reader:
    """Tables can start with anything, so a file that no other format claims is one."""
    with open_bytes(path) as file:
        start = file.read(1000)
    text = start.decode(marked_encoding(start) or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    return next((each for each in FORMATS if text.startswith(each.starts)), _TSV).load_reader()
