"""A diverged run harms no checkpoint, and its error says how to go on."""

import re
import shutil
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import beside_the_record, read_checkpoint
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, flags, refusal, train

KEEP_ONE = "--save-interval-updates 1 --keep-interval-updates 1 --max-update 4"


def contents(folder):
    paths = beside_the_record(folder.rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize(
    ("size", "options", "rate", "symptom"),
    [
        (1, "", 1e30, "After update 3, a weight is not finite or is beyond 65,504"),
        (2, f"{SAVERS} {SHARDED} --fp16", 1e3, "the validation loss is not finite"),
        (2, f"{SAVERS} --fp16 --disable-validation", 1e3, "the training loss is not finite"),
        (1, "--save-interval-updates 0", 1e30, "The gradient of update 4 is not finite."),
        (1, f"{SAVERS} --fp16 --save-interval-updates 0", 1e3, "even at --min-loss-scale"),
    ],
)
def test_a_diverged_state_replaces_nothing(size, options, rate, symptom, data, ranks, tmp_path):
    scales = "--fp16-init-scale 4 --min-loss-scale 1"
    command = flags(data, tmp_path, PLUGIN, OURS, KEEP_ONE, scales, options)
    ranks(size).run(train, f"{command} --max-update 2")
    before = contents(tmp_path)

    for said in ranks(size).run(refusal, train, f"{command} --lr {rate}"):
        assert symptom in said
        assert f"The last good checkpoint is {tmp_path}/checkpoint_last.pt, from update 2." in said
        assert said.endswith("and run the command again.")
    assert contents(tmp_path) == before
    assert len(ranks(size).run(train, command)[0]) == 2


def test_a_checkpoint_that_had_diverged_is_not_called_good(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--save-interval-updates 1 --max-update 3")
    ranks(1).run(train, f"{command} --max-update 2 --disable-validation")
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    state["model"]["decoder.layers.0.fc1.weight"].fill_(torch.nan)
    torch.save(state, tmp_path / "checkpoint_last.pt")
    shutil.copy(tmp_path / "checkpoint_last.pt", tmp_path / "checkpoint_1_2.pt")

    (said,) = ranks(1).run(refusal, train, command)
    option = re.search(r"--restore-file \S+", said)[0]
    assert option == f"--restore-file {tmp_path}/checkpoint_1_1.pt"
    assert len(ranks(1).run(train, f"{command} {option}")[0]) == 2


def train_in_dirty_memory(command):
    with mock.patch.object(torch, "FloatTensor", lambda size: torch.full((size,), torch.nan)):
        return train(command)


@pytest.mark.parametrize(("size", "options"), [(1, ""), (2, f"{SAVERS} {SHARDED}")])
def test_every_stored_tensor_is_finite(size, options, data, ranks, tmp_path):
    precision = "--fp16 --fp16-init-scale 4 --store-ema --ema-fp32 --max-update 1"
    ranks(size).run(train_in_dirty_memory, flags(data, tmp_path, PLUGIN, OURS, precision, options))
    state = read_checkpoint(tmp_path / "checkpoint_last.pt")
    for weights in (state["model"], state["extra_state"]["ema"]):
        assert "encoder.embed_positions._float_tensor" in weights
        assert [name for name, tensor in weights.items() if not tensor.isfinite().all()] == []
