"""The ranks and devices that a task finds in SLURM's variables."""

import os
from unittest import mock

import pytest
import torch

from fairseq_plugins.launch import launcher, rank_process
from fsdp_mt.errors import OptionError
from tests.support import slurm
from tests.support.runs import OURS, PLUGIN, flags, parse


@pytest.fixture
def places(data, tmp_path, monkeypatch):
    """The (rank, world size, device) of each rank that a task would start, on made-up GPUs."""
    slurm.install(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    found = []

    def start_rank(index, main, cfg, kwargs):
        options = cfg.distributed_training
        rank = options.distributed_rank
        rank = kwargs["start_rank"] + index if rank is None else rank
        found.append((rank, options.distributed_world_size, index))

    def spawn(function, arguments, count, join):
        for index in range(count):
            function(index, *arguments[:2], dict(arguments[2], threads=None))
        return mock.Mock()

    def find(variables, gpus, more="--distributed-port 29500"):
        cfg = parse(flags(data, tmp_path, PLUGIN, OURS, "--distributed-world-size 1", more))
        cfg.common.cpu = not gpus
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.multiple(torch.cuda, is_available=lambda: gpus, device_count=lambda: gpus),
            mock.patch.object(torch.multiprocessing, "spawn", spawn),
            mock.patch.object(rank_process.multiprocessing, "set_start_method"),
            mock.patch.object(rank_process, "_stock_distributed_main", start_rank),
        ):
            launcher.launch(cfg, lambda cfg: found.append("alone"))
        return found

    return find


@pytest.mark.parametrize(
    ("job", "gpus", "expected"),
    [
        ((3, 1, 2), 2, [(4, 6, 0), (5, 6, 1)]),
        ((3, 1, 2), 1, [(2, 3, 0)]),
        ((3, 1, 2), 0, [(2, 3, 0)]),
        ((2, 4, 7), 4, [(7, 8, 3)]),
    ],
)
def test_a_slurm_task_finds_its_ranks_and_devices(job, gpus, expected, places):
    assert places(slurm.variables(*job), gpus) == expected


@pytest.mark.parametrize(
    ("asked", "gpus"),
    [
        ({}, 1),
        ({"SLURM_GPUS_PER_TASK": "2"}, 2),
        ({"SLURM_GPUS_PER_TASK": "a100:3,v100:1"}, 4),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, 2),
    ],
)
def test_tasks_that_see_only_their_own_gpus_are_refused_unless_shared(asked, gpus, places):
    variables = slurm.variables(2, 2, 3) | asked
    with pytest.raises(OptionError, match="Add --gpu-bind=none to srun"):
        places(variables, gpus)
    assert places(variables | {"SLURM_GRES_FLAGS": "allow-task-sharing"}, gpus) == [(3, 4, 0)]


@pytest.mark.parametrize(
    ("job", "each", "expected"),
    [((2, 2, 3), 1, [(3, 4, 1)]), ((2, 1, 1), 2, [(2, 4, 0), (3, 4, 1)])],
    ids=["--gpu-bind=none", "one task for each node"],
)
def test_gpus_per_task_works_where_a_task_sees_all_of_its_nodes(job, each, expected, places):
    asked = {"SLURM_GPUS_PER_TASK": str(each), "SLURM_TRES_PER_TASK": f"cpu=8,gres/gpu={each}"}
    assert places(slurm.variables(*job) | asked, 2) == expected


@pytest.mark.parametrize(
    ("changes", "more", "message"),
    [
        ({"PATH": ""}, "", "Put SLURM's commands on the PATH"),
        ({"SLURM_PROCID": ""}, "", "SLURM has not set SLURM_PROCID"),
        ({}, "--distributed-world-size 3", "2 nodes can't share evenly"),
    ],
)
def test_a_slurm_job_that_cannot_meet_is_refused(changes, more, message, places):
    with pytest.raises(OptionError, match=message):
        places(slurm.variables(2, 1, 0) | changes, 0, f"--distributed-port 29500 {more}")


def test_more_tasks_than_gpus_are_refused(places):
    with pytest.raises(SystemExit, match="has 2 GPUs, but more ranks"):
        places(slurm.variables(1, 4, 3), 2)


def test_slurm_tasks_without_a_port_are_told_that_they_run_alone(places, caplog):
    assert places(slurm.variables(2, 1, 0), 0, "") == ["alone"]
    assert "add --distributed-port" in caplog.text
