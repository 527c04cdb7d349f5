"""Pipelined runs through the real commands."""

import json

import pytest
import torch

from tests.support.commands import REPO, run
from tests.support.compare import assert_same_updates, learnt, load
from tests.support.pipelines import THREE_STAGES
from tests.support.runs import STOCK, flags, load_weights, train


@pytest.mark.parametrize(
    ("launcher", "size_flag"),
    [
        ("python", "--distributed-world-size 2"),
        ("torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2", ""),
    ],
    ids=["spawn", "torchrun"],
)
def test_fairseq_train_runs_two_pipelines(launcher, size_flag, data, stock, tmp_path):
    expected = stock(train, flags(data, tmp_path / "a", STOCK, "--update-freq 2"))
    process = run(
        f"{launcher} -m tests.support.runs {flags(data, tmp_path / 'b', THREE_STAGES, size_flag)}",
        cwd=tmp_path,
        env={"STATS": str(tmp_path / "stats"), "PYTHONPATH": str(REPO)},
    )
    actual = [json.loads(line) for line in (tmp_path / "stats").read_text().splitlines()]
    assert_same_updates(actual, expected)
    assert "pipeline of 3 stages on cpu:0, cpu:1, cpu:2" in process.stdout + process.stderr
    ours, theirs = (load(tmp_path / name) for name in "ba")
    assert ours["extra_state"]["val_loss"] == pytest.approx(
        theirs["extra_state"]["val_loss"], abs=1e-3
    )
    loaded = load_weights(tmp_path / "b" / "checkpoint_last.pt")
    torch.testing.assert_close(learnt(loaded), learnt(ours["model"]), rtol=0, atol=0)


def test_the_recipe_trains(prepared, tmp_path):
    process = run(
        f"fsdp-mt train pipeline task.data={prepared} common.cpu=true optimization.max_update=2 "
        "dataset.max_tokens=200 distributed_training.distributed_world_size=1",
        cwd=tmp_path,
    )
    assert "pipeline of 2 stages on cpu:0, cpu:1" in process.stdout
    assert load(tmp_path / "checkpoints")["optimizer_history"][-1]["num_updates"] == 2
