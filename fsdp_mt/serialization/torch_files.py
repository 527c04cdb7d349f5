"""One file of `torch.save`: written through to the disk, checked, and opened without its tensors.

The file is a zip archive, with a record for each storage and a CRC-32 for each record.
"""

import os
import pickle
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.serialization.stored_tensors import Extent, Key, StoredTensor, identify, map_tensors
from fsdp_mt.torch_compat import offset_in_file

_CHUNK_BYTES = 1 << 20
_ZIP_START = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def write(state: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch went on to close the archive
                raise error.__context__ from None
            raise
    sync(path)


def duplicate(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    sync(target)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def verify(path: Path, rank: int = 0, ranks: int = 1) -> None:
    """Compare the records with their checksums. Several ranks share the tensors among them."""
    with _open(path) as file:
        if not _is_archive(file):  # files from before torch 1.6 have no checksums
            return
        try:
            with zipfile.ZipFile(file) as archive:
                for number, record in enumerate(archive.infolist()):
                    is_tensor = record.filename.split("/")[-2:-1] == ["data"]
                    # torch can be told to leave the checksums at 0.
                    if record.CRC and (not is_tensor or number % ranks == rank):
                        _verify_record(archive, record, path)
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, RuntimeError) as error:
            raise _unreadable(path) from error


def _verify_record(archive: zipfile.ZipFile, record: zipfile.ZipInfo, path: Path) -> None:
    with archive.open(record) as stream:
        try:
            while stream.read(_CHUNK_BYTES):
                pass
        except zipfile.BadZipFile as error:
            raise DamagedCheckpointError(
                f"{path} is damaged: its record {record.filename} doesn't match its checksum."
            ) from error


def load(path: Path, allowed: Sequence[Any] = (), trust: bool = False) -> Any:
    """What was saved, with its tensors left on disk where the file permits.

    Only `allowed` classes and torch's own are built, unless the file is trusted.
    """
    # safe_globals takes out all it was given, also what the program had allowed before.
    extra = {*allowed, *_old_names(allowed)} - set(torch.serialization.get_safe_globals())
    with _open(path) as file, torch.serialization.safe_globals(list(extra)):
        is_archive = _is_archive(file)
        try:
            state = torch.load(file, "meta" if is_archive else "cpu", weights_only=True)
        except Exception as error:  # bad bytes can make an unpickler raise anything
            if not (risk := _risk_of_trusting(error, file)):
                raise _unreadable(path) from error
            if not trust:
                raise CheckpointError(
                    f"{path} {risk}, and loading that could run any code. If you trust the file, "
                    "add --trust-checkpoint."
                ) from error
            return torch.load(path, "cpu", weights_only=False, mmap=is_archive)
        return _leave_on_disk(state, path, identify(file.fileno())) if is_archive else state


def _risk_of_trusting(error: Exception, file: IO[bytes]) -> str | None:
    """Why torch has refused to load a file safely. None if the file is merely unreadable."""
    needed = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    if needed and isinstance(error, pickle.UnpicklingError):
        return f"holds a pickled {needed[1] or needed[2]}"
    file.seek(0)
    if "not in the zipfile format" in str(error) and _OLD_MAGIC in file.read(32):  # torch 2.16
        return "is a plain pickle, as torch wrote before 1.6"
    return None


def _old_names(allowed: Sequence[Any]) -> Iterator[tuple[type, str]]:
    """A library that moves a module keeps it in `sys.modules` under its old name, for pickles."""
    classes = [kind for kind in allowed if isinstance(kind, type)]
    homes = {id(sys.modules[kind.__module__]) for kind in classes}
    for name, module in sys.modules.copy().items():
        if id(module) in homes:
            for kind in classes:
                if module is sys.modules[kind.__module__] and name != kind.__module__:
                    yield kind, f"{name}.{kind.__qualname__}"


def _leave_on_disk(state: Any, path: Path, identity: tuple[int, ...]) -> Any:
    """Turn meta tensors into stored ones. torch has noted where each storage starts."""
    known: dict[Any, torch.Tensor] = {}

    def locate(key: Key, meta: torch.Tensor) -> torch.Tensor:
        start = offset_in_file(meta.untyped_storage())
        if start is None:  # it was saved as a meta tensor
            return meta
        start += int(meta.storage_offset()) * meta.itemsize
        span = sum((size - 1) * step for size, step in zip(meta.shape, meta.stride(), strict=True))
        count = span + 1 if meta.numel() else 0
        extents = [Extent(path, identity, start, count * meta.itemsize)]
        if not meta.is_contiguous():
            values = StoredTensor(extents, [count], meta.dtype).read()
            return values.as_strided(meta.shape, meta.stride())
        stored = StoredTensor(extents, meta.shape, meta.dtype)
        if meta.ndim == 0:
            return stored.read()
        return known.setdefault((start, meta.shape, meta.dtype), stored)

    return map_tensors(state, locate)


def _unreadable(path: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} can't be read as a checkpoint: it is cut short, overwritten or something else."
    )


def _open(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedCheckpointError(f"There is no checkpoint {path}. Check the path.") from error
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from error


def _is_archive(file: IO[bytes]) -> bool:
    start = file.read(len(_ZIP_START))
    file.seek(0)
    return start == _ZIP_START
