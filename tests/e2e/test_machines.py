"""Jobs on several nodes, which all are this machine, under torchrun and SLURM's variables."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time

import pytest

from tests.support import slurm
from tests.support.commands import BIN, REPO, run
from tests.support.compare import assert_same_bits, assert_same_updates, load
from tests.support.processes import children
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, STOCK, flags, train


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
        command = flags(data, tmp_path / "a", *options)
        job = f"--master-port {free_port()} -m tests.support.runs {command}"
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
    env["SLURM_CPUS_PER_TASK"] = re.findall(r"#SBATCH --cpus-per-task=(\d+)", script)[0]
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
    assert "srun was given --cpus-per-task=64\n" in (tmp_path / "log").read_text()
    assert "requeue" not in (tmp_path / "asked").read_text()


DEVICE_UNDER_TORCHRUN = """
import sys
from pathlib import Path
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fairseq_plugins.launch import launcher, rank_process
from fairseq.dataclass import utils
from tests.support.runs import PLUGIN, parse_flags

rank_process._stock_distributed_main = lambda device, *rest: print("device", repr(device))
launcher.launch(compose_recipe(Path(sys.argv[1]), ["common.cpu=true"]), print)
flags = parse_flags(f"nowhere {PLUGIN} --arch transformer --cpu")
launcher.launch(utils.convert_namespace_to_omegaconf(flags), print)
"""


def test_local_rank_is_the_device_for_recipes_and_for_flags(tmp_path):
    """fairseq reads the variable as it is imported, so this takes a new process."""
    (tmp_path / "device.py").write_text(DEVICE_UNDER_TORCHRUN)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "PYTHONPATH": str(REPO)}
    env |= {"WORLD_SIZE": "8", "RANK": "7", "LOCAL_RANK": "3"}
    process = run(f"python {tmp_path}/device.py {REPO}/recipes/tiny.yaml", env=env)
    assert process.stdout.splitlines().count("device 3") == 2
