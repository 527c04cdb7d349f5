"""A save is whole or absent, whatever ends it. Set KILLS for more than the usual 6 kills."""

import collections
import contextlib
import os
import random
import resource
import signal
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.checkpoints import beside_the_record, read_checkpoint
from tests.support.compare import assert_same_bits
from tests.support.ranks import rank_and_size
from tests.support.runs import (
    OURS,
    PLUGIN,
    SAVERS,
    SHARDED,
    STOCK,
    flags,
    parse,
    refusal,
    train,
    train_and_listen,
)

ASYNC = "--write-checkpoints-asynchronously"
EVERY_UPDATE = (PLUGIN, OURS, SAVERS, "--dropout 0.1 --save-interval-updates 1 --max-update 5")
KINDS = pytest.mark.parametrize("kind", ["", SHARDED], ids=["full", "sharded"])


@pytest.fixture(scope="module")
def unbroken(data, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, ranks(2).run(train, flags(data, folder, *EVERY_UPDATE))[0]


class Killer:
    """Learns which calls to the system the second save makes, and dies before one in the third."""

    CALLS = frozenset({"write_record", "open", "sendfile", "fsync", "link", "replace", "unlink"})

    def __init__(self, seed):
        self.rng, self.saves, self.calls, self.fatal = random.Random(seed), 0, [], None

    def __call__(self, frame, event, function):
        if event == "call" and frame.f_code.co_name == "write_checkpoint":
            self.saves += 1
            if self.saves == 3:
                counts = collections.Counter(self.calls)
                name = self.rng.choice(sorted(counts))
                self.fatal, self.calls = (name, self.rng.randint(1, counts[name])), []
        elif event == "c_call" and self.saves > 1 and function.__name__ in self.CALLS:
            self.calls.append(function.__name__)
            if self.fatal == (self.calls[-1], self.calls.count(self.calls[-1])):
                os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(command, victim, seed):
    """Two ranks, forked to spare their start-up. Returns the signal that ended the first to end."""
    parse(command)
    with tempfile.TemporaryDirectory() as folder:
        pids = []
        for rank in range(2):
            if pid := os.fork():
                pids.append(pid)
                continue
            try:
                dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
                if rank == victim:
                    sys.setprofile(killer := Killer(seed))
                    threading.setprofile(killer)
                train(command)
            finally:
                os._exit(0)
        status = os.waitpid(pids[victim], 0)[1]
        os.kill(pids[1 - victim], signal.SIGKILL)
        os.waitpid(pids[1 - victim], 0)
    return os.WIFSIGNALED(status) and os.WTERMSIG(status)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", 6))))
def test_after_a_kill_in_a_save_the_run_resumes(seed, unbroken, data, ranks, tmp_path):
    kind, victim = [("", 0), (SHARDED, 0), (SHARDED, 1), (SHARDED, 0)][seed % 4]
    options = (kind, ASYNC * (seed % 3 == 2), "--keep-interval-updates 1")
    command = flags(data, tmp_path, *EVERY_UPDATE, *options)
    assert ranks(1).run(train_until_killed, command, victim, seed) == [signal.SIGKILL]

    for path in tmp_path.glob("checkpoint*.pt"):
        read_checkpoint(path)
    updates, warnings = ranks(2).run(train_and_listen, command)[0]
    assert not warnings
    assert updates in (unbroken[1][2:], unbroken[1][3:])
    assert_same_bits(tmp_path, unbroken[0])
    assert not list(tmp_path.glob(".*")), "the next save clears up"


@contextlib.contextmanager
def full_disk(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def read_only(folder):
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


def train_with_trouble(command, trouble, folder, rank):
    """The trouble comes to one rank when the run is under way, as the files are written."""
    from fairseq_plugins.training.persistence import saving

    write = saving.write_checkpoint

    def troubled(*args):
        with trouble(folder) if rank_and_size()[0] == rank else contextlib.nullcontext():
            write(*args)

    with mock.patch.object(saving, "write_checkpoint", troubled):
        return refusal(train, command)


@pytest.mark.parametrize(
    ("options", "rank", "trouble", "reason"),
    [
        ("", 0, full_disk, "File too large"),
        (SHARDED, 1, full_disk, "File too large"),
        (f"{SHARDED} {ASYNC}", 1, full_disk, "File too large"),
        ("", 0, read_only, "Permission denied"),
    ],
)
def test_a_failed_save_is_explained_and_harms_no_other(
    options, rank, trouble, reason, unbroken, data, ranks, tmp_path
):
    command = flags(data, tmp_path, *EVERY_UPDATE, options, "--keep-interval-updates 1")
    ranks(2).run(train, f"{command} --max-update 2")
    before = saved_contents(tmp_path)

    for said in ranks(2).run(train_with_trouble, command, trouble, tmp_path, rank):
        assert said.startswith(f"Can't save {tmp_path}/checkpoint_last.pt: {reason}.")
    assert saved_contents(tmp_path) == before
    assert ranks(2).run(train, command)[0] == unbroken[1][2:]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_contents(folder):
    files = contents(folder)
    return {path: files[path] for path in beside_the_record(files)}


def test_a_read_only_folder_is_refused_before_training():
    from fairseq_plugins.launch.preflight import check_run

    with tempfile.TemporaryDirectory() as folder:
        cfg = parse(flags(folder, folder, *EVERY_UPDATE))
        with read_only(Path(folder)):
            assert f"{folder} is read-only" in refusal(check_run, cfg)


def train_past_a_slow_write(command):
    """The first checkpoint's files are held back until a later update has changed the model."""
    from fairseq_plugins.training.persistence import saving
    from fairseq_plugins.training.trainer import Trainer

    write, update, has_gone_on = saving.write_checkpoint, Trainer._update, threading.Event()

    def late_write(*args):
        assert has_gone_on.wait(60)
        write(*args)

    def noted_update(trainer, *args):
        log = update(trainer, *args)
        if trainer.get_num_updates() == 2:
            has_gone_on.set()
        return log

    with (
        mock.patch.object(saving, "write_checkpoint", late_write),
        mock.patch.object(Trainer, "_update", noted_update),
    ):
        return train(command)


@KINDS
def test_training_goes_on_while_files_are_written(kind, unbroken, data, ranks, tmp_path):
    command = flags(data, tmp_path, *EVERY_UPDATE, kind, ASYNC)
    assert ranks(2).run(train_past_a_slow_write, command)[0] == unbroken[1]
    for name in ("checkpoint_1_1.pt", "checkpoint_last.pt"):
        assert_same_bits(tmp_path / name, unbroken[0] / name)


@KINDS
def test_the_keep_flags_leave_what_stock_fairseq_leaves(kind, data, ranks, stock, tmp_path):
    keep = (
        "--save-interval-updates 1 --keep-interval-updates 2 --keep-interval-updates-pattern 4 "
        "--keep-last-epochs 2 --keep-best-checkpoints 2 --max-update 11 --max-tokens 400"
    )

    def command(name, *options):
        return flags(data, tmp_path / name, keep, *options).replace("--no-epoch-checkpoints", "")

    def names(folder, ending):
        """The last digit of a score is random in fairseq."""
        stems = (path.stem for path in (tmp_path / folder).glob(f"*{ending}"))
        return sorted(stem.rpartition(".")[0] or stem for stem in stems)

    stock(train, command("stock", STOCK, "--update-freq 2"))
    ranks(2).run(train, command("ours", PLUGIN, OURS, SAVERS, kind))
    assert len(names("stock", ".pt")) > 6
    assert names("ours", ".pt") == names("stock", ".pt")
    assert names("ours", ".shards") == (names("stock", ".pt") if kind else [])


def test_a_run_that_starts_from_links_leaves_their_targets_alone(data, ranks, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "linked"
    ranks(2).run(train, flags(data, source, *EVERY_UPDATE, SHARDED, "--max-update 1"))
    before = contents(source)
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)

    command = flags(data, folder, *EVERY_UPDATE, SHARDED, "--keep-interval-updates 1")
    assert len(ranks(2).run(train, command)[0]) == 4
    assert contents(source) == before
