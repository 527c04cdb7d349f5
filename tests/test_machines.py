"""Jobs on several nodes, which all are this machine, under torchrun and SLURM's variables."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from unittest import mock

import pytest
import torch

from fairseq_plugins.launch import ranks
from fsdp_mt.errors import OptionError
from tests import slurm
from tests.commands import BIN, REPO, run
from tests.compare import assert_same_bits, assert_same_updates, load
from tests.runs import OURS, PLUGIN, SAVERS, SHARDED, STOCK, flags, parse, refusal, train
from tests.test_signals import children


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        below = children(pid)
        os.kill(pid, signal.SIGKILL)
        for child in below:
            kill_tree(child)


@contextlib.contextmanager
def started(commands, log, **env):
    path = os.pathsep.join([str(log.parent), str(BIN), os.environ["PATH"]])
    env |= {"PATH": path, "PYTHONPATH": str(REPO), "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("w") as output:
        options = {"env": os.environ | env | {"OMP_NUM_THREADS": "1"}, "stdout": output}
        jobs = [subprocess.Popen(shlex.split(c), stderr=output, **options) for c in commands]
    try:
        yield jobs
    finally:
        for job in jobs:
            if job.poll() is None:
                kill_tree(job.pid)
                job.wait()


def wait_for(path, jobs, log):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert all(job.poll() is None for job in jobs), log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


def saved_updates(folder):
    return load(folder)["optimizer_history"][-1]["num_updates"]


@pytest.mark.parametrize(
    ("each", "layout"), [(1, ""), (2, f"--shard-group-size 2 {SHARDED}")], ids=["full", "hybrid"]
)
def test_two_torchrun_agents_equal_the_reference_and_resume_after_one_is_killed(
    each, layout, data, ranks, stock, tmp_path
):
    options = (PLUGIN, OURS, SAVERS, layout, "--update-freq 2 --save-interval-updates 3")
    log, stats = tmp_path / "log", [tmp_path / "before", tmp_path / "after"]

    def agents(until, stats):
        torchrun = f"torchrun --nnodes 2 --nproc-per-node {each} --master-addr 127.0.0.1"
        job = f"--master-port {free_port()} -m tests.runs {flags(data, tmp_path / 'a', *options)}"
        commands = [f"{torchrun} --node-rank {n} {job} --max-update {until}" for n in range(2)]
        return started(commands, log, STATS=str(stats))

    with agents(0, stats[0]) as (survivor, victim):
        wait_for(tmp_path / "a" / "checkpoint_last.pt", [survivor, victim], log)
        kill_tree(victim.pid)
        assert survivor.wait(120) == 1
    assert "lost its connection to a rank that has died" in log.read_text()

    saved = saved_updates(tmp_path / "a")
    with agents(saved + 4, stats[1]) as jobs:
        assert [job.wait(300) for job in jobs] == [0, 0], log.read_text()
    before, after = ([json.loads(line) for line in s.read_text().splitlines()] for s in stats)

    until = f"--max-update {saved + 4}"
    plain = flags(data, tmp_path / "stock", STOCK, until, f"--update-freq {4 * each} --no-save")
    assert_same_updates(before[:saved] + after, stock(train, plain))
    ranks(2 * each).run(train, flags(data, tmp_path / "b", *options, until))
    assert_same_bits(tmp_path / "a", tmp_path / "b")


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


def sbatch(data, folder, nodes, tasks, overrides):
    """Start the manual's script."""
    (script,) = re.findall(r"```bash\n(.*?)```", (REPO / "docs/machines.md").read_text(), re.DOTALL)
    (folder / "train.sh").write_text(script)
    slurm.install(folder)
    command = (
        f"bash {folder}/train.sh tiny task.data={data} checkpoint.save_dir={folder}/run "
        "common.cpu=true model.encoder_layers=1 model.decoder_layers=1 dataset.max_tokens=90 "
        f"dataset.num_workers=0 dataset.disable_validation=true task.eval_bleu=false {overrides}"
    )
    env = {"NODES": nodes, "TASKS": tasks, "PORT": free_port(), "SLURM_JOB_ID": 7}
    return started([command], folder / "log", **{key: str(value) for key, value in env.items()})


def test_the_sbatch_script_saves_and_requeues_with_a_task_for_each_node(prepared, tmp_path):
    size = "distributed_training.distributed_world_size=4 fsdp.shard_group_size=2"
    with sbatch(prepared, tmp_path, 2, 1, size) as (job,):
        wait_for(tmp_path / "run" / "checkpoint_last.pt", [job], tmp_path / "log")
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 0, (tmp_path / "log").read_text()
    assert f"stopping after {saved_updates(tmp_path / 'run')} " in (tmp_path / "log").read_text()
    assert len(load(tmp_path / "run")["extra_state"]["random_states"]) == 4
    asked = (tmp_path / "asked").read_text().splitlines()
    assert asked == ["show hostnames node[1-2]"] * 2 + ["requeue 7"]


def test_the_sbatch_script_ends_with_a_task_for_each_rank(prepared, tmp_path):
    with sbatch(prepared, tmp_path, 1, 2, "optimization.max_update=2") as (job,):
        assert job.wait(300) == 0, (tmp_path / "log").read_text()
    assert saved_updates(tmp_path / "run") == 2
    assert len(load(tmp_path / "run")["extra_state"]["random_states"]) == 2
    assert "requeue" not in (tmp_path / "asked").read_text()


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
            mock.patch.object(ranks.multiprocessing, "set_start_method"),
            mock.patch.object(ranks, "_stock_distributed_main", start_rank),
        ):
            ranks.launch(cfg, lambda cfg: found.append("alone"))
        return found

    return find


@pytest.mark.parametrize(
    ("job", "gpus", "expected"),
    [
        ((3, 1, 2), 2, [(4, 6, 0), (5, 6, 1)]),
        ((3, 1, 2), 1, [(2, 3, 0)]),
        ((3, 1, 2), 0, [(2, 3, 0)]),
        ((2, 4, 7), 4, [(7, 8, 3)]),
        ((2, 4, 7), 1, [(7, 8, 0)]),
    ],
)
def test_a_slurm_task_finds_its_ranks_and_devices(job, gpus, expected, places):
    assert places(slurm.variables(*job), gpus) == expected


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


DEVICE_UNDER_TORCHRUN = """
import sys
from pathlib import Path
from fairseq_plugins.config.recipes import compose_recipe
from fairseq_plugins.launch import ranks
from fairseq.dataclass import utils
from tests.runs import PLUGIN, parse_flags

ranks._stock_distributed_main = lambda device, *rest: print("device", repr(device))
ranks.launch(compose_recipe(Path(sys.argv[1]), ["common.cpu=true"]), print)
flags = parse_flags(f"nowhere {PLUGIN} --arch transformer --cpu")
ranks.launch(utils.convert_namespace_to_omegaconf(flags), print)
"""


def test_local_rank_is_the_device_for_recipes_and_for_flags(tmp_path):
    """fairseq reads the variable as it is imported, so this takes a new process."""
    (tmp_path / "device.py").write_text(DEVICE_UNDER_TORCHRUN)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "PYTHONPATH": str(REPO)}
    env |= {"WORLD_SIZE": "8", "RANK": "7", "LOCAL_RANK": "3"}
    process = run(f"python {tmp_path}/device.py {REPO}/recipes/tiny.yaml", env=env)
    assert process.stdout.splitlines().count("device 3") == 2
