"""What data workers keep of their rank's memory. The whole peak is in benchmarks/workers.py."""

import gc
import logging
import multiprocessing
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from fairseq_cli import train as fairseq_train
from torch.utils.data import DataLoader

from fairseq_plugins.training.persistence import saving
from fsdp_mt.host.worker_memory import WorkerMemory
from fsdp_mt.host.worker_pages import keep_from_workers
from tests.logs import logged
from tests.runs import OURS, PLUGIN, SAVERS, STOCK, flags, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")

WIDE = "--encoder-ffn-embed-dim 4096 --disable-validation"  # for tensors of many pages


class Owner:
    pass


def in_a_worker(function):
    (result,) = DataLoader([0], num_workers=1, collate_fn=lambda _: function())
    return result


def kept(tensors):
    """For each tensor, whether a new worker finds most of its values."""

    def count():
        return [int((tensor.detach().numpy() != 0).sum()) for tensor in tensors]

    here = count()
    assert all(here)
    return [there > own / 2 for there, own in zip(in_a_worker(count), here, strict=True)]


def test_a_worker_drops_what_is_named_and_the_rank_and_other_forks_keep_it():
    owner, (before, state, after) = Owner(), (torch.ones(20_001) for _ in range(3))
    keep_from_workers(owner, lambda _: {"state": [state, 7], "empty": torch.ones(0)})
    assert kept([state]) == [False]
    assert in_a_worker(lambda: bool(before.numpy().all() and after.numpy().all()))
    assert state.all()

    other = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not state.numpy().all())
    )
    other.start()
    other.join()
    assert other.exitcode == 0

    del owner
    assert kept([state]) == [True]


def anonymous_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def test_a_worker_drops_the_holes_in_the_heap_and_never_collects_the_ranks_objects():
    owner = Owner()
    keep_from_workers(owner, lambda _: [])
    blocks = [b"x" * 2**16 for _ in range(1024)]
    del blocks[::2]  # 32 MiB, which the blocks between them keep in the heap
    there, frozen = in_a_worker(lambda: (anonymous_bytes(), gc.get_freeze_count()))
    assert anonymous_bytes() - there > 16 * 2**20
    assert frozen > gc.get_freeze_count()


def after_each_update(command, look):
    """What `look(trainer)` returns, once the update's checkpoint is taken."""
    found, stock = [], fairseq_train.validate_and_save

    def then_look(cfg, trainer, *args):
        result = stock(cfg, trainer, *args)
        found.append(look(trainer))
        return result

    with mock.patch.object(fairseq_train, "validate_and_save", then_look):
        train(command)
    return found


def kept_state(trainer):
    """Of the weight, its gradient, its two moments and its average."""
    name = "encoder.layers.0.fc1.weight"
    weight = trainer.layout.entries[name].local
    moments = trainer.optimizer.optimizer.state[weight]
    average = trainer.ema._averages[name]
    return kept([weight, weight.grad, moments["exp_avg"], moments["exp_avg_sq"], average])


@pytest.mark.parametrize(
    ("options", "keeps_weights"), [(f"{OURS} {SAVERS}", False), (OURS, False), (STOCK, True)]
)
def test_workers_keep_no_state_also_after_a_resume(options, keeps_weights, data, tmp_path):
    for updates in (1, 2):
        more = f"--store-ema --max-update {updates}"
        command = flags(data, tmp_path, PLUGIN, options, WIDE, more)
        assert after_each_update(command, kept_state) == [[keeps_weights, *[False] * 4]]


def test_workers_keep_no_checkpoint_that_is_being_written(data, tmp_path):
    weights, is_writing, has_looked = [], threading.Event(), threading.Event()

    def write(index, *_):
        weights.append(index["model"]["encoder.layers.0.fc1.weight"])
        is_writing.set()
        has_looked.wait(60)

    def look(_):
        is_writing.wait(60)
        try:
            return kept(weights)
        finally:
            has_looked.set()

    more = "--max-update 1 --write-checkpoints-asynchronously"
    with mock.patch.object(saving, "write_checkpoint", write):
        assert after_each_update(flags(data, tmp_path, PLUGIN, OURS, WIDE, more), look) == [[False]]


def test_workers_change_no_update_and_count_in_the_log(data, tmp_path):
    more = "--no-save --max-tokens 900 --max-epoch 2 --max-update 0"
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, more)
    alone = logged(command)
    with mock.patch.object(WorkerMemory, "_added", return_value=64 * 2**30):
        helped = logged(f"{command} --num-workers 1")
    assert helped["updates"] == alone["updates"]
    assert helped["train"][-1]["host_gb"] > 64 > alone["train"][-1]["host_gb"]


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
