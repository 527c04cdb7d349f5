"""Whole runs of `fairseq-train`, against stock fairseq in one plain process."""

import json

import pytest
import torch

from tests.support.commands import REPO, last_line, run
from tests.support.compare import assert_same_updates, load
from tests.support.runs import OURS, PLUGIN, SAVERS, SMALL, flags, train


def issue_3353(data):
    """The command of fairseq issue 3353, smaller, and without its memory savers."""
    return (
        f"{data} --task translation_multi_simple_epoch --arch transformer_vaswani_wmt_en_de_big "
        "--encoder-normalize-before --decoder-normalize-before --layernorm-embedding "
        "--sampling-method temperature --sampling-temperature 5 --encoder-langtok src "
        f"--decoder-langtok --lang-dict {data}/langs.txt --lang-pairs en-de,en-fr "
        f"--source-dict {data}/dict.txt --target-dict {data}/dict.txt --label-smoothing 0.2 "
        "--criterion label_smoothed_cross_entropy --lr-scheduler inverse_sqrt --warmup-updates 5 "
        f"--lr 0.002 --keep-best-checkpoints 2 --patience 10 --cpu {SMALL} --max-tokens 80 "
        "--max-update 20 --no-epoch-checkpoints"
    )


ITS_SAVERS = f"{PLUGIN} {SAVERS} --no-reshard-after-forward --optimizer cpu_adam --update-freq 4"


@pytest.mark.parametrize(
    ("launcher", "size_flag"),
    [
        ("python", "--distributed-world-size 2"),
        ("torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2", ""),
    ],
    ids=["spawn", "torchrun"],
)
def test_the_command_of_issue_3353_equals_the_reference(launcher, size_flag, data, stock, tmp_path):
    command = f"{issue_3353(data)} --dropout 0"
    expected = stock(
        train,
        f"{command} --optimizer adam --update-freq 8 --num-workers 0 "
        f"--no-save --save-dir {tmp_path}/unused",
    )

    process = run(
        f"{launcher} -m tests.support.runs {command} {ITS_SAVERS} {size_flag} --num-workers 1",
        cwd=tmp_path,
        env={"STATS": str(tmp_path / "stats"), "PYTHONPATH": str(REPO)},
    )

    actual = [json.loads(line) for line in (tmp_path / "stats").read_text().splitlines()]
    assert len(actual) == 20
    assert_same_updates(actual, expected)
    assert "5 FSDP units, 4 recomputed layers" in process.stdout + process.stderr
    assert len(list(tmp_path.glob("checkpoints/checkpoint.best_loss_*.pt"))) == 2


def test_the_command_of_issue_3353_trains_in_fp16(data, tmp_path):
    process = run(
        f"fairseq-train {issue_3353(data)} {ITS_SAVERS} --distributed-world-size 2 --fp16 "
        "--log-format json",
        cwd=tmp_path,
    )
    lines = [line for line in process.stdout.splitlines() if "| valid |" in line]
    losses = [float(json.loads(line[line.index("{") :])["valid_loss"]) for line in lines]
    assert losses[-1] < losses[0] - 0.2
    saved = load(tmp_path / "checkpoints")
    assert saved["last_optimizer_state"]["loss_scale"] > 0
    weight = saved["model"]["encoder.layers.0.fc1.weight"]
    assert not torch.equal(weight, weight.half().float()), "the fp32 masters are what is saved"


SABOTAGE = """
import os, signal, sys, time
import torch.distributed as dist
from fairseq.tasks import FairseqTask
from fairseq_cli.train import cli_main

def fail(grad):
    {}

def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
    loss, size, log = criterion(model, sample)
    if update_num == 1 and dist.get_rank() == 1:
        loss.register_hook(fail)
    optimizer.backward(loss)
    return loss, size, log

FairseqTask.train_step = train_step
if __name__ == "__main__":
    cli_main()
"""


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise KeyError('the first cause')", "KeyError: 'the first cause'"),
        ("raise RuntimeError('CUDA out of memory')", "Lower --max-tokens"),
        ("time.sleep(600)", "Rank 0 waited 5 seconds for another rank"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "Rank 1 was ended by SIGKILL"),
    ],
    ids=["error", "out of memory", "stall", "death"],
)
def test_a_failure_on_one_rank_ends_the_job_with_its_cause(failure, message, data, tmp_path):
    (tmp_path / "sabotage.py").write_text(SABOTAGE.format(failure))
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--distributed-world-size 2")
    process = run(
        f"python {tmp_path}/sabotage.py {command} --fsdp-timeout 5", fails=True, timeout=90
    )
    assert message in last_line(process)
