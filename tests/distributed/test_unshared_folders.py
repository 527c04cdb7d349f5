"""Ranks on machines that don't share their save directory."""

import os
import shutil

import torch

from tests.support.runs import OURS, PLUGIN, SAVERS, flags, refusal, train


def resume_at_home(homes, command):
    """Each rank has a working folder of its own, as if on its machine's disk."""
    start, rank = os.getcwd(), torch.distributed.get_rank()
    os.chdir(homes / str(rank))
    try:
        return refusal(train, command.replace("RANK", str(rank)))
    finally:
        os.chdir(start)


def test_ranks_that_see_different_checkpoints_are_refused(data, ranks, tmp_path):
    def command(folder, *more):
        return flags(data, folder, PLUGIN, OURS, SAVERS, *more)

    def said(folder):
        (message,) = set(ranks(2).run(resume_at_home, tmp_path, command(folder)))
        return message

    ranks(2).run(train, command(tmp_path / "0" / "run", "--max-update 1"))
    shutil.copytree(tmp_path / "0" / "run", tmp_path / "0" / "run0")
    (tmp_path / "1").mkdir()
    assert said("run").startswith("Rank 1 can't see run/checkpoint_last.pt")
    assert said("runRANK").startswith("Rank 1 can't see run0/checkpoint_last.pt")

    shutil.copytree(tmp_path / "0" / "run", tmp_path / "1" / "run")
    ranks(2).run(train, command(tmp_path / "0" / "run", "--max-update 2"))
    assert said("run").startswith("Rank 1 sees another run/checkpoint_last.pt")
