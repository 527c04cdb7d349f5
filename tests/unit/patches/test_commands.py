"""What the patches make of a command: whether it trains, and whether it trusts checkpoints."""

import fractions
from unittest import mock

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq_cli import train

from fairseq_plugins.patches import commands
from fsdp_mt.errors import CheckpointError
from tests.support.commands import REPO
from tests.support.runs import PLUGIN, parse, parse_flags

TRAINING = f"nowhere {PLUGIN} --arch transformer"


def users_main(cfg):
    train.main(cfg)


@pytest.mark.parametrize(
    ("main", "more", "path", "trains"),
    [
        (train.main, "", None, True),  # whose checks then ask for an optimizer
        (users_main, "--optimizer adam", None, True),
        (users_main, "--optimizer adam", "model.pt", False),
        (users_main, "", None, False),
    ],
)
def test_only_training_is_checked_and_launched_as_training(main, more, path, trains):
    cfg = parse(f"{TRAINING} {more}")
    cfg.common_eval.path = path
    with mock.patch.multiple(commands, launch=mock.DEFAULT, launch_training=mock.DEFAULT) as ways:
        commands.call_main(cfg, main)
    assert (ways["launch_training"].called, ways["launch"].called) == (trains, not trains)


def test_fairseqs_loader_trusts_only_after_the_flag(tmp_path):
    state = torch.load(REPO / "tests/fixtures/format_2.pt", weights_only=False)
    torch.save(state | {"pickled": fractions.Fraction(1, 3)}, tmp_path / "model.pt")

    parse_flags(f"{TRAINING} --trust-checkpoint")
    try:
        loaded = checkpoint_utils.load_checkpoint_to_cpu(tmp_path / "model.pt")
    finally:
        parse_flags(TRAINING)
    assert loaded["pickled"] == fractions.Fraction(1, 3)
    with pytest.raises(CheckpointError, match="add --trust-checkpoint"):
        checkpoint_utils.load_checkpoint_to_cpu(tmp_path / "model.pt")


def test_a_subword_scheme_without_options_can_be_chosen():
    from fairseq.data.encoders import build_bpe
    from fairseq.dataclass import utils

    cfg = utils.convert_namespace_to_omegaconf(parse_flags(f"{TRAINING} --bpe characters"))
    assert build_bpe(cfg.bpe).encode("ab c") == "a b \u2581 c"


def test_the_average_of_a_checkpoint_can_be_saved_as_a_model(tmp_path):
    source = REPO / "tests/fixtures/format_2.pt"
    with pytest.raises(CheckpointError, match="no averaged weights"):
        checkpoint_utils.load_ema_from_checkpoint(source)

    state = torch.load(source, weights_only=False)
    state["extra_state"]["ema"] = {name: 2 * tensor for name, tensor in state["model"].items()}
    torch.save(state, tmp_path / "both.pt")
    checkpoint_utils.save_ema_as_checkpoint(f"{tmp_path}/both.pt", f"{tmp_path}/average.pt")
    saved = checkpoint_utils.load_checkpoint_to_cpu(tmp_path / "average.pt")
    torch.testing.assert_close(saved["model"], state["extra_state"]["ema"], equal_nan=True)
