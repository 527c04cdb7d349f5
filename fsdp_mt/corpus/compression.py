"""Opens plain, compressed and archived files alike.

A file in a zip or tar archive has a path as if the archive were a folder: corpus.zip/train.en.
"""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from backports import zstd

from fsdp_mt.errors import DataError

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}

# What an archive may unpack to: the larger of these. Real text shrinks far less.
MOST_GROWTH = 100  # times its own size
ALWAYS_ALLOWED = 256 << 20  # bytes

_SIGNATURES = {
    ".gz": rb"\x1f\x8b",
    ".xz": rb"\xfd7zXZ\x00",
    ".bz2": rb"BZh[1-9]1AY&SY",
    ".zst": rb"\x28\xb5\x2f\xfd",
}
_KINDS = {".zip": "zip", ".tar": "tar", ".tgz": "tar", ".tbz2": "tar", ".txz": "tar"}
_DAMAGE = (
    OSError,
    EOFError,
    lzma.LZMAError,
    zlib.error,
    zstd.ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
# zipfile and tarfile raise these too, for a password, an unknown method or a damaged header.
_BAD_HEADER = (RuntimeError, ValueError, OverflowError)
_MOST_PADDING = 16 << 20  # bytes after the last file of a tar archive
_UNPACK = "If you trust it, unpack it and give the folder."

_Members = dict[Path, Callable[[], contextlib.AbstractContextManager[Any]]]  # what opens each


def without_compression(path: Path) -> Path:
    """The name that the file would have if it were unpacked."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def without_packing(path: Path) -> Path:
    """Without an archive's suffix too."""
    bare = without_compression(path)
    return bare.with_suffix("") if has_archive_suffix(path) else bare


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The unpacked content. A file that is cut short or damaged raises a DataError when read."""
    with _reported(path, _DAMAGE), contextlib.ExitStack() as stack:
        if archive := archive_around(path):
            if path not in _members(archive):
                raise DataError(f"{archive} has no file {path.relative_to(archive)}.")
            with _reported(path, _BAD_HEADER):
                file = stack.enter_context(_members(archive)[path]())
        else:
            file = stack.enter_context(path.open("rb"))
        start = file.peek(16)
        signed = (suffix for suffix, mark in _SIGNATURES.items() if re.match(mark, start))
        opener = OPENERS.get(next(signed, path.suffix.lower()))
        yield stack.enter_context(opener(file)) if opener else file


@contextlib.contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """For formats that are read from their end. What is packed goes into a temporary file."""
    with open_bytes(path) as file:
        if type(file) is io.BufferedReader:
            yield file
            return
        packed = (archive_around(path) or path).stat().st_size
        with tempfile.TemporaryFile() as copy:
            while block := file.read(1 << 20):
                check_growth(path, packed, copy.tell() + len(block), "If you trust it, unpack it.")
                copy.write(block)
            copy.seek(0)
            yield copy


def is_file(path: Path) -> bool:
    archive = archive_around(path)
    return path in _members(archive) if archive else path.is_file()


def archive_around(path: Path) -> Path | None:
    """The archive that the path leads into, if any."""
    holder = next((parent for parent in path.parents if parent.exists()), None)
    return holder if holder and is_archive(holder) else None


def is_archive(path: Path) -> bool:
    return path.is_file() and _kind(path) is not None


def has_archive_suffix(path: Path) -> bool:
    return without_compression(path).suffix.lower() in _KINDS


def archived_files(archive: Path) -> list[Path]:
    return list(_members(archive))


def check_growth(path: Path, packed: int, unpacked: int, remedy: str) -> None:
    if unpacked > (limit := max(ALWAYS_ALLOWED, MOST_GROWTH * packed)):
        raise DataError(
            f"{path} unpacks to more than {limit:,} bytes, the limit for a file of {packed:,}. "
            f"{remedy}"
        )


@contextlib.contextmanager
def _reported(path: Path, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or str(error)[:200] or "it is cut short"
        raise DataError(f"Can't read {path}: {cause}.") from error


def _kind(path: Path) -> str | None:
    with open_bytes(path) as file:
        start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start.startswith((b"ustar\0", b"ustar  \0"), 257):
        return "tar"
    return _KINDS.get(without_compression(path).suffix.lower())


def _members(archive: Path) -> _Members:
    status = archive.stat()
    return _list(archive, status.st_size, (status.st_ino, status.st_ctime_ns))


@functools.lru_cache(16)
def _list(archive: Path, size: int, version: object) -> _Members:
    """Once for each version of the file, because listing a tar archive reads all of it."""
    with _reported(archive, _DAMAGE + _BAD_HEADER):
        return _list_zip(archive, size) if _kind(archive) == "zip" else _list_tar(archive, size)


def _list_zip(archive: Path, size: int) -> _Members:
    content = zipfile.ZipFile(archive)  # open for as long as its list is kept
    # zipfile gives no more of a member than its listed size.
    check_growth(archive, size, sum(info.file_size for info in content.infolist()), _UNPACK)
    names = [name for name in content.namelist() if not name.endswith(("/", "\\"))]
    return {_inside(archive, name): functools.partial(content.open, name) for name in names}


def _list_tar(archive: Path, size: int) -> _Members:
    members: _Members = {}
    with open_bytes(archive) as file, tarfile.TarFile(fileobj=file) as content:
        unpacked = 0
        for info in content:
            if info.size < 0:
                raise tarfile.ReadError(f"{info.name} has a negative size")
            unpacked += tarfile.BLOCKSIZE + info.size
            check_growth(archive, size, unpacked, _UNPACK)
            if info.isfile():  # links are never followed
                members[_inside(archive, info.name)] = functools.partial(_open_tar, archive, info)
        # tarfile takes any bad header for the end. And gzip checks its sum only at its own end.
        padding = file.read(_MOST_PADDING)
        if not padding or padding.strip(b"\0"):
            raise tarfile.ReadError("it is damaged or cut short")
    return members


@contextlib.contextmanager
def _open_tar(archive: Path, info: tarfile.TarInfo) -> Iterator[Any]:
    with open_bytes(archive) as file, tarfile.TarFile(fileobj=file) as content:
        yield content.extractfile(info)


def _inside(archive: Path, name: str) -> Path:
    """Some Windows programs write backslashes, and tar keeps a leading slash if it is asked to."""
    return archive.joinpath(*(part for part in re.split(r"[/\\]", name) if part != ".."))
