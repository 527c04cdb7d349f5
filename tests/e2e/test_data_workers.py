"""What data workers keep of their rank's memory. The whole peak is in benchmarks/workers.py."""

import gc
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
from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, train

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
