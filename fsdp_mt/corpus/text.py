"""Reads lines of text, so that line N of one file stays beside line N of another."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fsdp_mt.corpus.compression import open_bytes
from fsdp_mt.errors import DataError

LONGEST_LINE = 1_000_000  # characters

_BLOCK_BYTES = 1 << 16
_MARKS = {  # UTF-32 comes first, because its mark starts with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def error_at(name: Path | str, line: int, problem: str) -> DataError:
    return DataError(f"Line {line:,} of {name} {problem}")


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark names, if the bytes start with one."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or compressed file."""
    with open_bytes(path) as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of UTF-8 text, or of UTF-16 or UTF-32 with a byte-order mark, without endings.

    Only a line feed ends a line. A lone carriage return is a space, unless most lines end in one.
    Each line is given as soon as it has arrived, so the stream may be a terminal.
    """
    count, unfinished = 0, ""
    for block in _with_line_feeds(_decode(stream)):
        text = unfinished + block
        lines = text.split("\n")
        if "\0" in text or len(text) > LONGEST_LINE:
            _check(lines, name, count + 1)
        unfinished = lines.pop()
        count += len(lines)
        yield from map(_tidy, lines) if "\r" in text or "\ufeff" in text else lines
    if last := _tidy(unfinished):
        yield last


def _tidy(line: str) -> str:
    # Files that were joined with cat have a byte-order mark at each joint.
    return line.lstrip("\ufeff").rstrip("\r").replace("\r", " ")


def _check(lines: list[str], name: str, first_number: int) -> None:
    for number, line in enumerate(lines, first_number):
        if "\0" in line:
            raise error_at(
                name,
                number,
                "is not UTF-8 text, nor UTF-16 with a byte-order mark. Convert the file to UTF-8, "
                "for example with iconv, or unpack it if it is an archive.",
            )
        if len(line) > LONGEST_LINE:
            raise error_at(
                name,
                number,
                f"is longer than the limit of {LONGEST_LINE:,} characters. Put one sentence on "
                "each line.",
            )


def _decode(stream: IO[bytes]) -> Iterator[str]:
    """Blocks of text. Bad bytes become NULs, which are refused where the line's number is known."""
    read = getattr(stream, "read1", stream.read)
    blocks = iter(lambda: read(_BLOCK_BYTES), b"")
    start = b""
    for block in blocks:
        start += block
        if len(start) >= len(codecs.BOM_UTF32) or b"\n" in start:
            break
    encoding = marked_encoding(start) or "utf-8"
    return codecs.iterdecode(itertools.chain([start], blocks), encoding, "fsdp_mt.nul")


def _with_line_feeds(blocks: Iterator[str]) -> Iterator[str]:
    """The same text, with line feeds if its start shows that carriage returns end its lines."""
    start = ""
    for block in blocks:
        start += block
        if "\n" in start or len(start) >= _BLOCK_BYTES:
            break
    blocks = itertools.chain([start], blocks)
    if len(re.findall(r"\r(?![\r\n])", start)) <= 2 * start.count("\n"):
        return blocks
    return map(io.IncrementalNewlineDecoder(None, translate=True).decode, _ended(blocks))


def _ended(blocks: Iterator[str]) -> Iterator[str]:
    """The newline decoder holds a last carriage return back until it has seen what follows."""
    block = ""
    for block in blocks:
        yield block
    if block.endswith("\r"):
        yield "\n"


codecs.register_error("fsdp_mt.nul", lambda error: ("\0", error.end))
