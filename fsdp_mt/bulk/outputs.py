"""Where a bulk job's lines go: to a stream, or to a file that a later run can go on with.

Beside the file, FILE.progress records the last whole window. A run that finds that record cuts the
file back to there. Each window is compressed by itself, since all formats can join such parts.
"""

import contextlib
import fcntl
import gzip
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsdp_mt.corpus.compression import OPENERS
from fsdp_mt.errors import DataError, OptionError

_START_AGAIN = "Add --overwrite to start again, or choose another --output."
_END_BYTES = 1 << 20


class Mark(NamedTuple):
    """How far a job has come."""

    items: int = 0  # of the input
    digest: str = ""  # of those
    sums: Sequence[float] = ()  # whatever the job adds up


class StreamOutput:
    start = Mark()

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def write(self, lines: Sequence[str], mark: Mark | None) -> None:
        """`mark` is given if the lines end a whole window."""
        self._stream.write(_encoded(lines))
        self._stream.flush()


class FileOutput:
    """Nothing in the file changes before the first `write`."""

    def __init__(
        self, file: IO[bytes], path: Path, settings: Mapping[str, Any], overwrite: bool
    ) -> None:
        self._file, self._path, self._settings = file, path, json.loads(json.dumps(settings))
        self._record = _record_of(path)
        self.start, self._size, self._has_begun = Mark(), 0, False
        if self._record.exists() and not overwrite and file.seek(0, os.SEEK_END):
            self._take_up()

    def _take_up(self) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            self.start, self._size = Mark(**record["mark"]), int(record["bytes"])
            before = dict(record["settings"])
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self._record} is damaged. {_START_AGAIN}") from error
        if changed := [name for name, now in self._settings.items() if before.get(name) != now]:
            raise OptionError(
                f"{self._path} was begun with another {', '.join(changed)}. {_START_AGAIN}"
            )
        if self._file.seek(0, os.SEEK_END) < self._size:
            raise DataError(f"{self._path} is shorter than it was left. {_START_AGAIN}")

    def write(self, lines: Sequence[str], mark: Mark | None) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._note(self.start)
            self._file.truncate(self._size)
        if lines or not self._size:  # an empty file is no valid compressed one
            self._file.write(_packed(_encoded(lines), self._path))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._size = self._file.seek(0, os.SEEK_END)
        if mark is not None:
            self._note(mark)

    def _note(self, mark: Mark) -> None:
        draft = self._record.with_name(f".{self._record.name}")
        with draft.open("w", encoding="utf-8") as file:
            record = {"settings": self._settings, "mark": mark._asdict(), "bytes": self._size}
            json.dump(record, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._record)


Output = StreamOutput | FileOutput


def check_output(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """For a command to call before it loads a model."""
    if not path.parent.is_dir():
        raise OptionError(f"There is no folder {path.parent} for --output. Make it first.")
    if not path.exists():
        return
    if not path.is_file():
        raise OptionError(f"--output {path} is no regular file. Without the flag, use a pipe.")
    if any(each.exists() and path.samefile(each) for each in inputs):
        raise OptionError(f"--output {path} is also the input. Choose another.")
    if path.stat().st_size and not (overwrite or _record_of(path).exists()):
        raise OptionError(f"{path} exists, and is no unfinished output. {_START_AGAIN}")


@contextlib.contextmanager
def open_output(path: Path, settings: Mapping[str, Any], overwrite: bool) -> Iterator[FileOutput]:
    """The file is finished if the block ends without an error.

    Args:
        settings: all that the content depends on besides the input, by the names that users know.
    """
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"Another job is writing {path}. Wait for it to end.") from None
        check_output(path, overwrite, ())  # another job may have finished it meanwhile
        yield FileOutput(file, path, settings, overwrite)
        _record_of(path).unlink(missing_ok=True)


def fingerprint(files: Sequence[Path]) -> str:
    """Of a model's files. A checkpoint ends with the checksums of all its tensors."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _END_BYTES))
            digest.update(b"%d:%b" % (size, file.read()))
    return digest.hexdigest()


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.progress")


def _encoded(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _packed(content: bytes, path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix == ".gz":
        return gzip.compress(content, mtime=0)  # or else no two runs would give the same bytes
    if suffix not in OPENERS:
        return content
    buffer = io.BytesIO()
    with OPENERS[suffix](buffer, "wb") as file:
        file.write(content)
    return buffer.getvalue()
