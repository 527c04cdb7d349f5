"""Reads lines of text, so that line N of one file stays beside line N of another."""

import codecs
import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_mt.corpus.compression import open_bytes
from fsdp_mt.errors import DataError

Place = int | str  # a line's number, or words like "row 3" for a file that has no lines

LONGEST_LINE = 1_000_000  # characters
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, and the surrogates that stand for bad bytes
NOT_UNICODE = (
    "is not UTF-8 text, nor UTF-16 with a byte-order mark. Convert the file to UTF-8, for example "
    "with iconv, or unpack it if it is an archive."
)

_START_BYTES = 1 << 16
_TOO_LONG = (
    f"is longer than the limit of {LONGEST_LINE:,} characters. Put one sentence on each line."
)
# JSON allows these inside a string, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_MARKS = {  # UTF-32 comes first, because its mark starts with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def error_at(name: Path | str, place: Place, problem: str) -> DataError:
    words = in_words(place)
    return DataError(f"{words[0].upper()}{words[1:]} of {name} {problem}")


def in_words(place: Place) -> str:
    return place if isinstance(place, str) else f"line {place:,}"


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark names, if the bytes start with one."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def start_of(path: Path) -> str:
    """Enough of a file to tell its format by. What isn't Unicode is left out."""
    with open_bytes(path) as file:
        start = file.read(_START_BYTES)
    return start.decode(marked_encoding(start) or "utf-8", "ignore").lstrip("\ufeff")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """For a format whose lines have no limit. Bad bytes of UTF-8 are read as surrogates."""
    with open_bytes(path) as file:
        source = _Previewed(file)
        marked = marked_encoding(source.start)
        yield io.TextIOWrapper(io.BufferedReader(source), marked or "utf-8", _errors(marked))


def read_lines(path: Path, charset: str | None = None) -> Iterator[str]:
    """The lines of a plain or compressed file, which may have declared its `charset`."""
    with open_bytes(path) as file:
        yield from decode_lines(file, str(path), charset)


def decode_lines(stream: io.BufferedIOBase, name: str, charset: str | None = None) -> Iterator[str]:
    """The lines of UTF-8 text, or of UTF-16 or UTF-32 with a byte-order mark, without endings.

    Text without such a mark is in the `charset` that it has declared, if any.
    Only a line feed ends a line. A lone carriage return is a space, unless most lines end in one.
    Each line is given as soon as it has arrived, so the stream may be a terminal.
    """
    source = _Previewed(stream)
    if not source.start:
        return
    marked = marked_encoding(source.start)
    encoding, bad_bytes = marked or "utf-8", NOT_UNICODE
    if charset and not marked:
        encoding, bad_bytes = charset, f"is not in {charset}, the charset that the file declares."
        _check_charset(charset, name)
    newline = None if _ends_lines_with_cr(source.start.decode(encoding, "ignore")) else "\n"
    text = io.TextIOWrapper(io.BufferedReader(source), encoding, _errors(marked), newline)

    number = 0
    try:
        while line := text.readline(LONGEST_LINE + 1):
            number += 1
            if NOT_TEXT.search(line):
                raise error_at(name, number, bad_bytes)
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                raise error_at(name, number, _TOO_LONG)
            # Files that were joined with cat have a byte-order mark at each joint.
            content = line.lstrip("\ufeff").rstrip("\r\n").replace("\r", " ")
            if content or line.endswith("\n"):
                yield content
    except UnicodeDecodeError as error:  # a character that is cut short, or beyond Unicode
        before = error.object[: error.start].decode(error.encoding, "ignore")
        raise error_at(name, number + 1 + before.count(newline or "\r"), bad_bytes) from None


def _errors(marked: str | None) -> str:
    """Bad bytes become surrogates, so that they are refused in their own line."""
    return "surrogatepass" if marked in ("utf-16", "utf-32") else "surrogateescape"


def _check_charset(charset: str, name: str) -> None:
    """The declaration was legible, so the charset must agree with ASCII."""
    with contextlib.suppress(LookupError, ValueError):
        if b"charset=".decode(charset, "surrogateescape") == "charset=":
            return
    raise DataError(
        f"{name} declares the charset {charset}, which is unknown or wrong. Correct it."
    )


def _ends_lines_with_cr(start: str) -> bool:
    """Excel for Mac ends rows so. Elsewhere, a break at a stray CR would misalign the pairs."""
    return len(re.findall(r"\r(?![\r\n])", start)) > 2 * start.count("\n")


class _Previewed(io.RawIOBase):
    """A stream whose first line is known before it is read. On a pipe, `peek` may give one byte."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self.start = b""
        while block := stream.read1(_START_BYTES):
            self.start += block
            if b"\n" in block or len(self.start) >= _START_BYTES:
                break
        self._unread, self._stream = io.BytesIO(self.start), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._unread.readinto(buffer) or self._stream.readinto1(buffer)
