"""Opens plain and compressed files alike."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from backports import zstd

from fsdp_mt.errors import DataError

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}

_SIGNATURES = {
    ".gz": rb"\x1f\x8b",
    ".xz": rb"\xfd7zXZ\x00",
    ".bz2": rb"BZh[1-9]1AY&SY",
    ".zst": rb"\x28\xb5\x2f\xfd",
}


def without_compression(path: Path) -> Path:
    """The name that the file would have if it were unpacked."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The unpacked content. A file that is cut short or damaged raises a DataError when read."""
    try:
        with path.open("rb") as file:
            start = file.peek()
            signed = (suffix for suffix, mark in _SIGNATURES.items() if re.match(mark, start))
            opener = OPENERS.get(next(signed, path.suffix.lower()))
            with opener(file) if opener else file as content:
                yield content
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Can't read {path}: {cause}.") from error
