"""A lock that names its holder, and that ends with it, on a local disk or on a network's.

The system's lock on the file settles it among the processes of one host. Between hosts, that lock
may be missing or outlive a dead host, so the holder also keeps rewriting its record in the file.
"""

import contextlib
import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.errors import CheckpointError

logger = logging.getLogger(__name__)

# All in seconds.
_HEARTBEAT = 3.0
_SILENCE = 30.0  # after which a holder counts as dead
_GRACE = 2.0  # for a killed holder on this host to end
_POLL = 0.1
_LONG_SILENCE = 3600.0  # by the clocks of two hosts, which may disagree

_ATTEMPTS = 10

_held: set[int] = set()  # file descriptors


class _Record(NamedTuple):
    host: str
    pid: int
    beat: int

    def holder(self) -> str:
        return f"process {self.pid} on {self.host}"


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock file at this path. If a process does, `wait`, or raise an error naming it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _wait_to_take(path) if wait else _take(path)
    _held.add(file)
    is_released = threading.Event()
    heart = threading.Thread(target=_beat, args=(file, path, is_released), daemon=True)
    heart.start()
    try:
        yield
    finally:
        is_released.set()
        heart.join()
        with contextlib.suppress(OSError):  # a file that stays is in no one's way
            if not _was_replaced(file, path):
                path.unlink()
        _held.discard(file)
        os.close(file)


def is_abandoned(path: Path) -> bool:
    """Whether nothing holds this lock. It doesn't wait, so a dead host's takes long to count."""
    try:
        with path.open("r+b") as file:
            is_ours, record = _lock(file.fileno(), grace=0), _read(path)
            if record and record.host == socket.gethostname() and is_ours is not None:
                return is_ours
            return time.time() - os.fstat(file.fileno()).st_mtime > _LONG_SILENCE
    except FileNotFoundError:
        return True
    except PermissionError:  # another user's
        return False


def _take(path: Path) -> int:
    attempts = (_try_to_take(path) for _ in range(_ATTEMPTS))
    if (file := next((each for each in attempts if each is not None), None)) is None:
        raise CheckpointError(
            f"Can't lock {path}, which keeps changing. Choose another --save-dir."
        )
    return file


def _wait_to_take(path: Path) -> int:
    """Whoever creates the file has the lock, which is atomic even without the system's locks."""
    seen, since = None, time.monotonic()
    while True:
        with contextlib.suppress(FileExistsError):
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_SYNC, 0o666)
            _lock(file)
            _write(file, 0)
            return file
        if (record := _read(path)) != seen:
            seen, since = record, time.monotonic()
        _remove_if_dead(path, seen, is_silent=time.monotonic() - since > _SILENCE)
        time.sleep(_POLL)


def _remove_if_dead(path: Path, record: _Record | None, is_silent: bool) -> None:
    is_here = record is not None and record.host == socket.gethostname()
    if not (is_here or is_silent):
        return
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        is_ours = _lock(file.fileno(), grace=0)  # also keeps other waiters from doing the same
        is_dead = is_ours if is_here and is_ours is not None else is_silent
        if is_dead and _read(path) == record and not _was_replaced(file.fileno(), path):
            path.unlink()


def _try_to_take(path: Path) -> int | None:
    """The locked file, or None if the path has come to mean another file."""
    with contextlib.ExitStack() as cleanup:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_SYNC, 0o666)
        cleanup.callback(os.close, file)
        is_ours, record = _lock(file), _read(path)
        if _was_replaced(file, path):
            return None
        is_here = record is not None and record.host == socket.gethostname()
        if is_ours is False and (is_here or record is None):
            raise _refusal(path, record)
        if record and not (is_ours and is_here):
            if _shows_life(path, record):
                raise _refusal(path, record)
            # A server may keep a dead host's lock on this file. And if the holder is only
            # suspended, a new file is what tells it of its loss.
            if not _was_replaced(file, path):
                path.unlink(missing_ok=True)
            return None
        _write(file, 0)
        cleanup.pop_all()
        return file


def _lock(file: int, grace: float | None = None) -> bool | None:
    """Whether this process has got the system's lock. None if the file system has no locks."""
    deadline = time.monotonic() + (_GRACE if grace is None else grace)
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL)
        except OSError:
            return None
        else:
            return True


def _shows_life(path: Path, record: _Record) -> bool:
    logger.warning(
        "%s was last used by %s. Waiting up to %.0f seconds to see whether that still runs.",
        *(path.parent, record.holder(), _SILENCE),
    )
    deadline = time.monotonic() + _SILENCE
    while (latest := _read(path)) == record and time.monotonic() < deadline:
        time.sleep(_POLL)
    return latest not in (None, record)


def _refusal(path: Path, record: _Record | None) -> CheckpointError:
    named = f": {record.holder()}" if record else ""
    return CheckpointError(
        f"Another job is saving in {path.parent}{named}. The two would overwrite each other's "
        "checkpoints. End that job, or choose another --save-dir (checkpoint.save_dir)."
    )


def _beat(file: int, path: Path, is_released: threading.Event) -> None:
    count = 0
    while not is_released.wait(_HEARTBEAT):
        count += 1
        if _was_replaced(file, path) and (record := _read(path)) and not _is_own(record):
            logger.error(
                "%s has taken over %s while this job was silent, so this one ends.",
                *(record.holder(), path.parent),
            )
            os._exit(1)
        with contextlib.suppress(OSError):  # the next save reports a disk that has failed
            _write(file, count)


def _is_own(record: _Record) -> bool:
    return (record.host, record.pid) == (socket.gethostname(), os.getpid())


def _write(file: int, beat: int) -> None:
    # Of one length, so that each covers the last.
    os.pwrite(file, f"{socket.gethostname()} {os.getpid()} {beat}".ljust(320).encode(), 0)


def _read(path: Path) -> _Record | None:
    """It opens the file anew, which is what makes NFS fetch another host's changes."""
    try:
        host, pid, beat = path.read_text(encoding="utf-8").split()
        return _Record(host, int(pid), int(beat))
    except (OSError, ValueError):
        return None


def _was_replaced(file: int, path: Path) -> bool:
    try:
        return not os.path.samestat(os.fstat(file), path.stat())
    except OSError:
        return True


def _close_in_child() -> None:
    """A forked data worker would otherwise share the lock, and keep it after its rank's death."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)
