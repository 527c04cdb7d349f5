"""Reads lines of text, so that line N of one file stays beside line N of another."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fsdp_mt.errors import DataError

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}

_SAMPLE_BYTES = 1 << 16


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or compressed file."""
    try:
        with OPENERS.get(path.suffix, open)(path, "rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(
            f"Can't read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of UTF-8 text, or of UTF-16 with a byte-order mark, without their endings.

    Only a line feed ends a line. A lone carriage return is a space, unless the file has no other
    line endings.
    """
    buffered = io.BufferedReader(stream, _SAMPLE_BYTES)  # type: ignore[type-var]
    start = buffered.peek(_SAMPLE_BYTES)
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    ending = "\r" if b"\r" in start and b"\n" not in start else "\n"
    # Bad bytes become NULs, which are refused below, where the line's number is known.
    text = io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8", "fsdp_mt.nul", ending)
    for number, line in enumerate(text, 1):
        if "\0" in line:
            raise DataError(
                f"Line {number:,} of {name} is not UTF-8 text. Convert the file to UTF-8, for "
                "example with iconv. A compressed file's name must end in .gz, .xz or .bz2."
            )
        # Files that were joined with cat have a byte-order mark at each joint.
        yield line.lstrip("\ufeff").rstrip("\r\n").replace("\r", " ")


codecs.register_error("fsdp_mt.nul", lambda error: ("\0", error.end))
