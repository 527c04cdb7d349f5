"""Signals that arrive at a chosen point of a run."""

import os
import signal
import sys
import time
from unittest import mock

import pytest

from tests.support.processes import hear_ctrl_c
from tests.support.runs import OURS, PLUGIN, flags, parse, train


def train_until_signalled(command, update, send=lambda: signal.raise_signal(signal.SIGUSR1)):
    from fairseq.tasks import FairseqTask

    step = FairseqTask.train_step

    def signalled_step(task, sample, **arguments):
        if arguments["update_num"] == update - 1:
            send()
        return step(task, sample, **arguments)

    with mock.patch.object(FairseqTask, "train_step", signalled_step):
        return train(command)


@pytest.mark.parametrize(
    "options",
    [
        "--lr-scheduler reduce_lr_on_plateau --lr-threshold 0.9 --save-interval 2 --update-freq 15",
        "--lr 0 --validate-interval-updates 2 --patience 2 --max-update 20",
    ],
)
def test_a_validation_after_the_signal_is_not_forgotten(options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--max-update 7", options)
    unbroken = ranks(1).run(train, f"{command} --no-save")[0]
    before = ranks(1).run(train_until_signalled, command, 2)[0]
    assert len(before) == 2
    assert before + ranks(1).run(train, command)[0] == unbroken


def press_ctrl_c_twice(command, pause):
    """The exit status of a rank that is forked, to spare its start-up."""

    def press():
        signal.raise_signal(signal.SIGINT)
        time.sleep(pause)
        signal.raise_signal(signal.SIGINT)

    parse(command)
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        hear_ctrl_c()
        train_until_signalled(command, 2, press)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(("pause", "status"), [(0, 0), (0.6, 130)], ids=["echo", "second"])
def test_only_a_second_ctrl_c_stops_at_once(pause, status, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS)
    assert ranks(1).run(press_ctrl_c_twice, command, pause) == [status]
    assert (tmp_path / "checkpoint_last.pt").exists() == (status == 0)


def reported_in_a_worker(errors):
    """How many of these reach the hook through which the thread that hands over batches reports."""
    from fairseq_plugins.launch import signals

    with mock.patch.object(sys, "excepthook") as hook, signals.caught():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        for error in errors:
            sys.excepthook(error, error(), None)
        os._exit(hook.call_count)


def test_a_worker_is_silent_only_about_a_rank_that_was_cut_off(ranks):
    assert ranks(1).run(reported_in_a_worker, [ConnectionResetError, EOFError, ValueError]) == [1]
