"""A signal that arrives in the update before a validation."""

import signal
from unittest import mock

import pytest

from tests.support.runs import OURS, PLUGIN, flags, train


def train_until_signalled(command, update):
    from fairseq.tasks import FairseqTask

    step = FairseqTask.train_step

    def signalled_step(task, sample, **arguments):
        if arguments["update_num"] == update - 1:
            signal.raise_signal(signal.SIGUSR1)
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
