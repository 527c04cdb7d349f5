"""`eta` in the log, and the progress bar on a terminal."""

import contextlib
import fcntl
import logging
import os
import pty
import re
import struct
import sys
import termios
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, flags, train

QUICK = (PLUGIN, OURS, "--log-interval 1 --disable-validation --max-tokens 600")
PACE = 10  # seconds for an update


def etas(command):
    """By a clock that only the updates move."""
    from fairseq_plugins.training.monitors import time_left
    from fairseq_plugins.training.trainer import Trainer

    clock, update = [1000.0], Trainer._update

    def timed_update(trainer, *args):
        clock[0] += PACE
        return update(trainer, *args)

    def time_trained(trainer):
        return trainer.get_num_updates() * PACE

    with (
        mock.patch.object(time_left, "time", SimpleNamespace(monotonic=lambda: clock[0])),
        mock.patch.multiple(Trainer, _update=timed_update, cumulative_training_time=time_trained),
    ):
        return [row.get("eta") for row in logged(command)["train_inner"]]


@pytest.mark.parametrize(
    ("size", "limits"),
    [
        (1, "--max-update 4 --max-epoch 9 --stop-time-hours 1"),
        (2, "--max-update 99 --max-epoch 4 --update-freq 2,1,3"),
        (1, "--max-update 0 --max-epoch 2 --update-freq 4 --skip-remainder-batch"),
    ],
)
def test_the_time_left_is_right_also_after_a_resume(size, limits, data, ranks, tmp_path):
    command = flags(data, tmp_path, *QUICK, "--sampling-method concat", limits)
    (first,) = ranks(size).run(etas, f"{command} --max-update 1")[0]
    assert first == 0
    rest = ranks(size).run(etas, command)[0]
    assert rest
    assert rest == [PACE * left for left in reversed(range(len(rest)))]


def test_a_time_limit_counts_earlier_starts_and_no_limit_gives_no_time(data, ranks, tmp_path):
    command = flags(data, tmp_path, *QUICK, "--max-update 0")
    ranks(1).run(etas, f"{command} --max-update 2")
    assert ranks(1).run(etas, f"{command} --stop-time-hours {45 / 3600}") == [[15, 5, 0]]
    (unlimited,) = ranks(1).run(rows_until_patience_ends, command)
    assert unlimited
    assert [row for row in unlimited if "eta" in row] == []


def rows_until_patience_ends(command):
    def stop(*args):  # no mock, as a run clears this function's attributes
        return True

    with mock.patch("fairseq_cli.train.should_stop_early", stop):
        rows = logged(command)
    return rows["train_inner"] + rows["train"]


def on_terminal(command, columns, is_piped=False):
    """What the terminal has got, and what the pipe has."""
    ends = [pty.openpty(), os.pipe()]
    fcntl.ioctl(ends[0][1], termios.TIOCSWINSZ, struct.pack("4H", columns and 24, columns, 0, 0))
    received = [b"", b""]

    def read(index):
        with contextlib.suppress(OSError), open(ends[index][0], "rb", buffering=0) as end:
            while chunk := end.read(4096):
                received[index] += chunk

    readers = [threading.Thread(target=read, args=(index,)) for index in (0, 1)]
    for reader in readers:
        reader.start()
    level = logging.root.level
    with open(ends[0][1], "w") as terminal, open(ends[1][1], "w") as pipe:
        screen = logging.StreamHandler(output := pipe if is_piped else terminal)
        screen.setFormatter(logging.Formatter("LINE %(name)s: %(message).70s"))
        logging.root.setLevel(logging.INFO)
        with (
            mock.patch.multiple(sys, stdout=output, stderr=terminal),
            mock.patch.object(logging.root, "handlers", [screen]),
            mock.patch.dict(os.environ, TERM="xterm"),
        ):
            train(command.replace("--log-format none", ""))
        logging.root.setLevel(level)
    for reader in readers:
        reader.join()
    return [each.decode() for each in received]


def visible_lines(text):
    """A carriage return lets later text cover the earlier."""
    for line in text.split("\r\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        yield shown.rstrip()


@pytest.mark.parametrize("columns", [100, 0])
def test_a_terminal_gets_a_bar_that_leaves_no_trace(columns, data, ranks, tmp_path):
    command = flags(data, tmp_path, *QUICK, f"--max-update 4 --log-file {tmp_path}/own.log")
    ((text, _),) = ranks(1).run(on_terminal, command, columns)
    assert re.search(r"\repoch 1 +25%\|.+\| update 1, \d\d:\d\d left", text)
    assert re.search(r"100%\|.+\| update 4, 00:00 left", text)
    lines = list(visible_lines(text))
    assert [line for line in lines if "%|" in line or line.endswith(" left")] == []
    assert sum(line.startswith("LINE train_inner: ") for line in lines) == 4
    assert lines[-1] == ""
    for name in ("own.log", "fsdp-mt.log"):
        log = (tmp_path / name).read_bytes()
        assert b"eta=" in log
        assert not re.search(rb"\r|%\|", log)


@pytest.mark.parametrize(
    ("option", "is_piped"),
    [("--log-format simple", False), ("--no-progress-bar", False), ("", True)],
)
def test_a_pipe_and_an_explicit_choice_get_only_lines(option, is_piped, data, ranks, tmp_path):
    command = flags(data, tmp_path, *QUICK, "--max-update 2 --no-save", option)
    (received,) = ranks(1).run(on_terminal, command, 100, is_piped)
    assert received[is_piped].count("LINE train_inner: ") == 2
    assert "%|" not in "".join(received)
