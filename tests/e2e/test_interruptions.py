"""Kills and Ctrl-Cs at seeded points. Set INTERRUPTIONS for more than the usual 7."""

import contextlib
import fcntl
import functools
import itertools
import os
import random
import signal
import time
from typing import NamedTuple

import pytest

from tests.support import jobs
from tests.support.checkpoints import read_checkpoint
from tests.support.compare import assert_same_bits
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, flags, train, train_and_listen

# An epoch has 4 updates, so a run soon validates, replaces its workers and rotates its checkpoints.
RUN = (PLUGIN, OURS, SAVERS, "--dropout 0.1 --max-tokens 400 --encoder-layers 1 --decoder-layers 1")
SAVES = "--save-interval-updates 2 --keep-interval-updates 1"
BLOWS = [
    ("kill", "worker"),
    ("Ctrl-C twice", "group"),
    ("kill", "rank"),
    ("Ctrl-C", "launcher"),
    ("kill", "group"),
    ("Ctrl-C", "group"),
    ("kill", "launcher"),
]


class Draw(NamedTuple):
    blow: str
    victim: str
    launcher: str | None  # None starts it warm
    loader: str
    saving: str
    resumes: bool  # whether the job that is hit has itself started from a checkpoint
    updates: int  # the blow comes after so many, and 0 puts it into the start
    delay: float  # and so many seconds later
    index: int  # of the rank or the worker


def draw(seed):
    rng = random.Random(seed)
    launcher = {5: jobs.TORCHRUN, 7: "python"}.get(seed % 8)
    updates = 0 if rng.random() < 0.25 else rng.randint(1, 5)
    return Draw(
        *BLOWS[seed % len(BLOWS)],
        launcher,
        "--loader stream" * (seed % 3 == 2),
        f"{rng.choice(['', SHARDED])} {rng.choice(['', '--write-checkpoints-asynchronously'])}",
        resumes=rng.random() < 0.5,
        updates=updates,
        delay=rng.uniform(0, 0.2 if updates else 8 if launcher else 2.5),
        index=rng.randrange(2),
    )


def strike(job, drawn):
    job.wait_for(lambda: len(job.updates()) >= drawn.updates)
    time.sleep(drawn.delay)
    number = signal.SIGKILL if drawn.blow == "kill" else signal.SIGINT
    if drawn.victim == "worker":
        job.wait_for(job.workers)
        deadline = time.monotonic() + 180
        while job.pid in job.processes():  # a worker that has served its epoch is not missed
            assert time.monotonic() < deadline, job.log()
            jobs.send(number, job.workers()[drawn.index :][:1])
            time.sleep(0.5)
    elif drawn.victim == "rank":
        jobs.send(number, job.wait_for(lambda: job.ranks()[drawn.index :][:1]))
    else:
        pid = job.pid if drawn.victim == "launcher" else -job.pid  # as a terminal does
        jobs.send(number, [pid])
        if drawn.blow == "Ctrl-C twice":
            time.sleep(0.55)
            jobs.send(number, [pid])


def is_free(lock):
    with lock.open() as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def saved_updates(folder):
    states = map(read_checkpoint, folder.glob("checkpoint*.pt"))  # so each must be whole
    return max((state["optimizer_history"][-1]["num_updates"] for state in states), default=0)


@pytest.fixture(scope="module")
def start_warm():
    with jobs.warm_starts() as start:
        yield start


@pytest.fixture(scope="module")
def unbroken(data, ranks, tmp_path_factory):
    @functools.cache
    def run(loader, updates):
        folder = tmp_path_factory.mktemp("unbroken")
        command = flags(data, folder, *RUN, loader, f"--max-update {updates}")
        return folder, ranks(2).run(train, command)[0]

    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTERRUPTIONS", 7))))
def test_an_interrupted_job_leaves_nothing_in_the_way_and_resumes(
    seed, start_warm, unbroken, data, ranks, tmp_path
):
    drawn, folder = draw(seed), tmp_path / "run"
    command = flags(data, folder, *RUN, drawn.loader, SAVES, drawn.saving)
    first = len(ranks(2).run(train, f"{command} --max-update 2")[0]) if drawn.resumes else 0
    start = functools.partial(jobs.start, drawn.launcher) if drawn.launcher else start_warm
    with start(command, tmp_path / "job") as job:
        strike(job, drawn)
        status = job.end()

    assert status != 0, job.log()
    # The system frees a process's lock a moment after its first thread has ended.
    jobs.wait_until(lambda: all(map(is_free, folder.glob(".lock"))), job.log, seconds=2)
    taken, saved = first + len(job.updates()), saved_updates(folder)
    assert saved >= max(first, taken - 4), "at most one save is under way, and the next is due"
    if drawn.updates and drawn.blow == "Ctrl-C":
        assert saved == taken, job.log()
        assert not (folder / ".lock").exists()
    if drawn.victim == "worker":  # torch raises at any point, even where Python can only print it
        assert "has lost a data worker" in job.log(), job.log()
    elif drawn.updates and drawn.launcher != jobs.TORCHRUN:  # which prints one of its own
        assert "Traceback" not in job.log(), job.log()

    end = next(n for n in itertools.count(4, 4) if n > taken)
    reference, expected = unbroken(drawn.loader, end)
    # A kill between the renames of the first save leaves it only under its other names.
    lacks_last = saved > 0 and not (folder / "checkpoint_last.pt").exists()
    resumed, warnings = ranks(2).run(train_and_listen, f"{command} --max-update {end}")[0]
    assert ["_last.pt is missing" in x for x in warnings.splitlines()] == [True] * lacks_last
    assert job.updates() == expected[first:taken]
    assert resumed == expected[-len(resumed) :]
    assert len(resumed) <= end - saved + 2, "checkpoint_last.pt is the last to be renamed"
    assert_same_bits(folder, reference)
    assert not list(folder.glob(".*"))
