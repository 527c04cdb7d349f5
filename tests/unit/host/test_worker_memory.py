"""Reading the data workers' memory from a made-up /proc."""

import logging
import multiprocessing
import os
import sys
from unittest import mock

import pytest

from fsdp_mt.host.worker_memory import WorkerMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")


def write_sizes(proc, pid, **sizes):
    (proc / str(pid)).mkdir(exist_ok=True)
    lines = ["00400000-7ffc0000 ---p 00000000 00:00 0 [rollup]"]
    lines += [f"{name}:   {size} kB" for name, size in sizes.items()]
    (proc / f"{pid}/smaps_rollup").write_text("\n".join(lines))


@pytest.fixture
def workers(monkeypatch):
    live = [mock.Mock(pid=-1), mock.Mock(pid=-2)]
    monkeypatch.setattr(multiprocessing, "active_children", lambda: live)
    return live


def test_pages_count_once_and_a_worker_may_have_ended(workers, tmp_path):
    # The rank has 700 of its own, and shares 300 with a worker that has 40 more.
    write_sizes(tmp_path, os.getpid(), Anonymous=1000, Pss_Anon=850)
    write_sizes(tmp_path, -1, Anonymous=340, Pss_Anon=190)
    memory = WorkerMemory(tmp_path)
    assert memory.note_update() == 40 * 1024
    write_sizes(tmp_path, -1, Anonymous=310, Pss_Anon=160)
    assert memory.note_update() == 40 * 1024


def test_readings_grow_rare_until_there_are_more_workers(workers):
    memory = WorkerMemory()
    with mock.patch.object(memory, "_added", return_value=0) as read:
        for _ in range(400):
            memory.note_update()
        assert read.call_count == len([1, 2, 4, 8, 16, 32, 64, 128, 256, 384])
        workers.append(mock.Mock(pid=-3))
        memory.note_update()
        assert read.call_count == 11


def test_a_system_that_cannot_size_workers_is_named_once(workers, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    memory = WorkerMemory(tmp_path)
    assert [memory.note_update() for _ in range(4)] == [0] * 4
    assert caplog.text.count("host_gb leaves out the data workers") == 1
