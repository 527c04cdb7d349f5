"""What a rank tells torch before it joins the others."""

import os
from unittest import mock

import pytest
import torch

from fairseq_plugins.launch import rank_process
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
