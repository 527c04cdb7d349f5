"""The lock on a save directory, with the kinds of locking that network disks have."""

import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization import folder_lock
from fsdp_mt.serialization.folder_lock import locked

# It holds the lock under the given host name, with a forked worker that lives until stdin closes.
HOLDER = """
import os, pathlib, socket, sys
from fsdp_mt.serialization import folder_lock
folder_lock._HEARTBEAT, socket.gethostname = 0.02, lambda: sys.argv[2]
with folder_lock.locked(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def unsupported(*args):
    raise OSError(errno.ENOSYS, "no locks here")


LOCKS = {"shared": fcntl.flock, "per host": lambda *args: None, "none": unsupported}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "_GRACE", 0)
    return tmp_path / ".lock"


def holder(path, host):
    command = [sys.executable, "-c", HOLDER, path, host]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize(
    ("host", "locks"),
    [(socket.gethostname(), "shared"), *(("node7", locks) for locks in LOCKS)],
    ids=["here", *LOCKS],
)
def test_a_holder_keeps_others_out_until_it_is_killed(host, locks, path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", LOCKS[locks])
    with holder(path, host) as first:
        with pytest.raises(CheckpointError, match=f"process {first.pid} on {host}"), locked(path):
            pass
        first.kill()
        first.wait()
        monkeypatch.setattr(folder_lock, "_SILENCE", 0.1)
        with locked(path):
            assert path.read_text().split()[1] == str(os.getpid())
    assert not path.exists()


def test_a_lock_that_the_server_keeps_for_a_dead_host_is_taken_over(path, monkeypatch):
    monkeypatch.setattr(folder_lock, "_SILENCE", 0.1)
    path.write_text("node7 4242 9")
    with path.open() as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        with locked(path):
            assert path.read_text().split()[1] == str(os.getpid())


def test_a_holder_that_has_lost_the_lock_ends(path):
    with holder(path, "node7") as first:
        path.unlink()
        with locked(path):
            assert first.wait(30) == 1


@pytest.mark.parametrize("flock", LOCKS.values(), ids=LOCKS)
def test_a_waiter_outlasts_another_hosts_holder_and_takes_over_once_it_is_dead(
    flock, path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(folder_lock, "_SILENCE", 1.0)
    beats, read = set(), folder_lock._read

    def read_and_kill(lock):
        beats.add(read(lock))
        if len(beats) == 15:  # polls, which take longer than the silence
            process.kill()
        return read(lock)

    with holder(path, "elsewhere") as process:
        monkeypatch.setattr(folder_lock, "_read", read_and_kill)
        with locked(path, wait=True):
            assert process.poll() is not None
            assert read(path).pid == os.getpid()


def test_a_lock_is_abandoned_once_its_holder_is_known_to_be_dead(path):
    with locked(path):
        assert not folder_lock.is_abandoned(path)
    assert folder_lock.is_abandoned(path)
    path.write_text(f"{socket.gethostname()} 1 0")
    assert folder_lock.is_abandoned(path)
    path.write_text("elsewhere 1 0")
    assert not folder_lock.is_abandoned(path)
    os.utime(path, (0, 0))
    assert folder_lock.is_abandoned(path)
