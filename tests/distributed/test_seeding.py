"""With dropout on, a run depends on the ranks times `--update-freq`, and not on either alone."""

from unittest import mock

import pytest
import torch

from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, train

# 11 batches an epoch, so its third update has only 3 of 4. GELU has no kink to fall across.
RUN = (
    "--dropout 0.3 --attention-dropout 0.1 --activation-fn gelu --max-tokens 230 "
    "--sampling-method concat --disable-validation --max-update 5"
)


def gradients(command):
    """Those of each update, and the number of real micro-batches that this rank gave it."""
    from fairseq_plugins.training.trainer import Trainer

    found, counts, step = [], [], Trainer.train_step

    def watched(trainer, samples):
        if not found:
            found.append(mixes.gradients_at_each_step(trainer))
        counts.append(sum(map(bool, samples)))
        return step(trainer, samples)

    with mock.patch.object(Trainer, "train_step", watched):
        train(command)
    return found[0], counts


@pytest.mark.parametrize(
    "options",
    [f"{OURS} {SAVERS}", f"{OURS} {SAVERS} --row-width 32", f"{STOCK} --ddp-backend fully_sharded"],
)
def test_layouts_agree_across_an_epochs_end_and_a_resume(options, data, ranks, tmp_path):
    def run(name, size, more=""):
        command = flags(data, tmp_path / name, PLUGIN, options, RUN, more)
        return ranks(size).run(gradients, f"{command} --update-freq {4 // size}")[0]

    expected, counts = run("one", 1)
    assert counts[:4] == [4, 4, 3, 4]
    resumed = run("resumed", 2, "--max-update 1")[0] + run("resumed", 1, "--max-update 2")[0]
    resumed += run("resumed", 2)[0]
    for actual in (run("two", 2)[0], resumed):
        assert len(actual) == 5
        assert max(map(relative_error, actual, expected)) < 1e-5
    without_dropout, _ = run("plain", 1, "--dropout 0 --attention-dropout 0 --max-update 1")
    assert relative_error(without_dropout[0], expected[0]) > 0.1


def is_deterministic_in_updates(command):
    from fairseq.tasks import FairseqTask

    seen = set()

    def note(*unused):
        seen.add(torch.are_deterministic_algorithms_enabled())

    with mock.patch.object(FairseqTask, "optimizer_step", note):
        train(command)
    return seen, torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("is_on", [False, True])
def test_the_flag_chooses_deterministic_kernels_for_the_run_alone(is_on, data, ranks, tmp_path):
    options = "--max-update 1 --no-save --row-width 16", "--deterministic" * is_on
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, *options)
    assert ranks(1).run(is_deterministic_in_updates, command) == [({is_on}, False)]
