"""A scheduler's signal makes every rank finish the update, save and exit."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time

import pytest

from tests.support.commands import BIN, REPO
from tests.support.compare import assert_same_bits, load
from tests.support.processes import children, hear_ctrl_c, is_running
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, flags, train

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# No checkpoint is due, and the data workers stay the same.
LONG_EPOCH = (PLUGIN, OURS, SAVERS, "--dropout 0.1 --virtual-data-size 50000")


def processes_of(launcher):
    """The ranks are the launcher's children that have children, which are the data workers."""
    ranks = [pid for pid in children(launcher) if children(pid)]
    workers = [pid for rank in ranks for pid in children(rank)]
    assert len(ranks) == 2
    return {"launcher": [launcher], "one rank": ranks[1:], "all": [*workers, *ranks, launcher]}


@contextlib.contextmanager
def training(launcher, command, stats, log, prepare=hear_ctrl_c):
    """An endless job on two ranks, and its processes, once it has taken an update."""
    size = "--distributed-world-size 2" * (launcher == "python")
    endless = f"{command} --max-update 0 --num-workers 1 {size}"
    program, *args = shlex.split(f"{launcher} -m tests.support.runs {endless}")
    env = os.environ | {"STATS": str(stats), "PYTHONPATH": str(REPO), "GLOO_SOCKET_IFNAME": "lo"}
    with (
        log.open("w") as output,
        subprocess.Popen(
            [BIN / program, *args], env=env, stdout=output, stderr=output, preexec_fn=prepare
        ) as job,
    ):
        processes = {"all": []}
        try:
            deadline = time.monotonic() + 180
            while not stats.exists():
                assert job.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.02)
            processes = processes_of(job.pid)
            yield job, processes
        finally:
            for pid in filter(is_running, {*processes["all"], *children(job.pid), job.pid}):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("launcher", "number", "whom", "kind"),
    [
        ("python", signal.SIGTERM, "all", SHARDED),
        ("python", signal.SIGUSR1, "launcher", ""),
        ("python", signal.SIGUSR1, "one rank", "--write-checkpoints-asynchronously"),
        ("python", signal.SIGINT, "all", ""),
        (TORCHRUN, signal.SIGTERM, "all", ""),
        (f"{TORCHRUN} --signals-to-handle SIGTERM,SIGUSR1", signal.SIGUSR1, "all", SHARDED),
    ],
    ids=[
        "spawn-TERM",
        "spawn-USR1-launcher",
        "spawn-USR1-rank",
        "spawn-INT",
        "torchrun-TERM",
        "torchrun-USR1",
    ],
)
def test_a_signalled_run_saves_and_resumes(launcher, number, whom, kind, data, ranks, tmp_path):
    options = (*LONG_EPOCH, kind)
    stats, log = tmp_path / "stats", tmp_path / "log"
    with training(launcher, flags(data, tmp_path / "a", *options), stats, log) as (job, processes):
        for pid in processes[whom]:
            os.kill(pid, number)
        job.wait(120)

    # torchrun reports any signal that it gets as a failure.
    assert job.returncode == (130 if number == signal.SIGINT else launcher != "python"), (
        log.read_text()
    )
    assert log.read_text().count("Press Ctrl-C again") == (number == signal.SIGINT)
    assert "A signal has come" in log.read_text()
    assert "Rank" not in log.read_text()
    before = [json.loads(line) for line in stats.read_text().splitlines()]
    assert load(tmp_path / "a")["optimizer_history"][-1]["num_updates"] == len(before)

    until = f"--max-update {len(before) + 2}"
    after = ranks(2).run(train, flags(data, tmp_path / "a", *options, until))[0]
    assert before + after == ranks(2).run(train, flags(data, tmp_path / "b", *options, until))[0]
    assert_same_bits(tmp_path / "a", tmp_path / "b")


def as_a_background_job():
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@pytest.mark.parametrize("launcher", ["python", TORCHRUN], ids=["spawn", "torchrun"])
def test_no_process_outlives_a_killed_launcher(launcher, data, tmp_path):
    command, files = flags(data, tmp_path, *LONG_EPOCH), (tmp_path / "stats", tmp_path / "log")
    with training(launcher, command, *files, as_a_background_job) as (job, processes):
        job.kill()
        deadline = time.monotonic() + 30
        while left := list(filter(is_running, processes["all"])):
            assert time.monotonic() < deadline, f"{left} of {processes['all']} go on"
            time.sleep(0.05)
