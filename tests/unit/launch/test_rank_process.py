"""What a rank tells torch before it joins the others, and how it ends."""

import os
import signal
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_storage_fd

from fairseq_plugins.launch import rank_process, signals
from fairseq_plugins.launch.training_run import run_training
from tests.support.runs import OURS, PLUGIN, flags, parse


@pytest.mark.parametrize(
    ("more", "given", "gpu"),
    [
        ("", None, "1"),
        ("--pipeline-model-parallel --pipeline-devices 0,1 --pipeline-balance 4,4", "1", "3"),
    ],
)
def test_nccl_is_bound_to_the_gpu_that_the_rank_uses(more, given, gpu, data, tmp_path, monkeypatch):
    cfg, seen = parse(flags(data, tmp_path, PLUGIN, OURS, more)), []
    cfg.common.cpu = False
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if given:
        monkeypatch.setenv("LOCAL_RANK", given)

    def look(cfg):
        seen.append(os.environ.get("LOCAL_RANK"))

    def join_and_run(index, main, cfg, kwargs):
        look(cfg)
        main(cfg)

    monkeypatch.setattr(rank_process, "_stock_distributed_main", join_and_run)
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 4):
        rank_process.distributed_main(1, look, cfg, {})
    assert seen == [gpu, given]


@pytest.mark.parametrize("error", [ConnectionResetError, EOFError])
@pytest.mark.parametrize("is_a_batch", [True, False])
def test_a_worker_that_dies_as_it_hands_over_a_batch_is_named(
    error, is_a_batch, data, tmp_path, monkeypatch
):
    shared = mock.Mock(detach=mock.Mock(side_effect=error))

    def run(*unused):
        rebuild_storage_fd(torch.UntypedStorage, shared, 1) if is_a_batch else shared.detach()

    monkeypatch.setattr(rank_process, "_stock_distributed_main", run)
    with pytest.raises(SystemExit) as ended:
        rank_process.distributed_main(0, print, parse(flags(data, tmp_path, PLUGIN, OURS)), {})
    message = str(ended.value)
    assert ("has lost a data worker" in message) == is_a_batch
    assert ("Traceback" in message) != is_a_batch


def test_signals_are_still_caught_while_the_runs_objects_are_collected(data, tmp_path):
    handlers = []

    class Loader:
        def __init__(self, cfg):
            self.circle = self

        def __del__(self):
            handlers.append(signal.getsignal(signal.SIGTERM))

    run_training(Loader, parse(flags(data, tmp_path, PLUGIN, OURS)))
    assert [handler.__module__ for handler in handlers] == [signals.__name__]
