"""`--heartbeat-timeout` ends a stalled rank, and leaves a sound run alone."""

import logging
import os
import threading
import time
from unittest import mock

import pytest

from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse, train


def stall_in(method, command, log):
    """The exit status of a rank that is forked, to spare its start-up."""
    from fairseq.tasks import FairseqTask

    parse(command)
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        logging.getLogger("fairseq_plugins").addHandler(logging.FileHandler(log))
        with mock.patch.object(FairseqTask, method, side_effect=lambda *_, **__: time.sleep(30)):
            train(command)
    finally:
        os._exit(2)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("train_step", SAVERS),
        ("optimizer_step", "--pipeline-model-parallel --pipeline-devices 0,1"),
        ("valid_step", ""),
    ],
)
def test_a_stalled_rank_ends(method, options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--heartbeat-timeout 1 --max-update 1", options)
    assert ranks(1).run(stall_in, method, command, tmp_path / "log") == [1]
    assert "raise --heartbeat-timeout" in (tmp_path / "log").read_text()


def threads_left_by(command):
    before = set(threading.enumerate())
    train(command)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    return [thread.name for thread in set(threading.enumerate()) - before]


def test_nothing_keeps_watch_after_the_run(data, ranks, tmp_path):
    options = "--heartbeat-timeout 100 --max-update 1 --no-save --disable-validation"
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, options)
    assert ranks(1).run(threads_left_by, command) == [[]]
