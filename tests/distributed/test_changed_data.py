"""A resumed run goes on in its epoch only if its record of samples still means the same text."""

import shutil

import numpy as np
import pytest
import torch

from tests.support.compare import load
from tests.support.runs import OURS, PLUGIN, flags, train, train_and_listen

ONCE = f"{PLUGIN} {OURS} --disable-validation --virtual-data-size 300"


@pytest.fixture(scope="module")
def stopped(data, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    ranks(1).run(train, flags(data, folder, ONCE, "--max-update 2"))
    return folder


def other_words(data, save_dir):
    """Every sentence keeps its length."""
    tokens = np.fromfile(data / "train.en-de.de.bin", "<u2")
    np.where(tokens > 4, tokens - 1, tokens).tofile(data / "train.en-de.de.bin")


def no_fingerprint(data, save_dir):
    state = load(save_dir)
    del state["extra_state"]["train_iterator"]["samples"]["fingerprint"]
    torch.save(state, save_dir / "checkpoint_last.pt")


@pytest.mark.parametrize(
    ("change", "options", "starts_again"),
    [
        (other_words, "", True),
        (None, "--lang-pairs en-fr,en-de", True),
        (None, "--sampling-temperature 5", True),
        (None, "", False),
        (no_fingerprint, "", False),
    ],
)
def test_the_epoch_starts_again_if_as_many_samples_are_other_ones(
    change, options, starts_again, stopped, data, ranks, tmp_path
):
    moved = shutil.copytree(data, tmp_path / "data")
    save_dir = shutil.copytree(stopped, tmp_path / "run")
    if change:
        change(moved, save_dir)
    command = flags(moved, save_dir, ONCE, options, "--max-update 3")
    _, warnings = ranks(1).run(train_and_listen, command)[0]

    assert ("so the epoch starts again" in warnings) == starts_again
    position = load(save_dir)["extra_state"]["train_iterator"]
    assert position["iterations_in_epoch"] == (1 if starts_again else 3)
