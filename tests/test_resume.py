"""Full checkpoints."""

import os

import pytest
import torch

from fairseq_plugins.checkpoint_files import read_checkpoint
from fsdp_mt.errors import CheckpointError
from tests.commands import REPO
from tests.compare import assert_same_updates, learnt, load
from tests.runs import OURS, PLUGIN, SAVERS, STOCK, flags, load_weights, refusal, train


@pytest.mark.parametrize(
    "options",
    ["", "--bf16 --store-ema", "--fp16 --freeze embed_tokens --not-fsdp-flatten-parameters"],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(options, data, ranks, tmp_path):
    options = (
        PLUGIN,
        OURS,
        SAVERS,
        "--dropout 0.2 --update-freq 2 --decoder-layerdrop 0.3",
        options,
    )
    unbroken = ranks(2).run(train, flags(data, tmp_path / "a", *options, "--max-update 10"))[0]
    first = ranks(2).run(train, flags(data, tmp_path / "b", *options, "--max-update 3"))[0]
    second = ranks(2).run(train, flags(data, tmp_path / "b", *options, "--max-update 10"))[0]

    assert first + second == unbroken
    a, b = load(tmp_path / "a"), load(tmp_path / "b")
    for part in (
        lambda state: learnt(state["model"]),
        lambda state: learnt(state["extra_state"].get("ema", {})),
        lambda state: state["last_optimizer_state"]["state"],
    ):
        torch.testing.assert_close(part(b), part(a), rtol=0, atol=0)


def test_adam_and_cpu_adam_resume_each_other_on_any_rank_count(data, ranks, stock, tmp_path):
    expected = stock(train, flags(data, tmp_path / "a", STOCK, "--update-freq 6 --max-update 4"))

    def leg(until, *options):
        return flags(data, tmp_path / "b", *options, f"--max-update {until}")

    actual = stock(train, leg(1, STOCK, "--update-freq 6"))
    actual += ranks(2).run(train, leg(2, PLUGIN, OURS, SAVERS, "--update-freq 3"))[0]
    actual += ranks(3).run(train, leg(3, PLUGIN, STOCK, SAVERS, "--update-freq 2"))[0]
    actual += ranks(1).run(train, leg(4, PLUGIN, OURS, "--update-freq 6"))[0]
    assert_same_updates(actual, expected)


def test_an_unsharded_optimizer_with_factored_state_resumes(data, ranks, tmp_path):
    options = (PLUGIN, STOCK, "--optimizer adafactor")

    def command(name, until):
        return flags(data, tmp_path / name, *options, f"--max-update {until}").replace(
            "--adam-eps 1e-6", ""
        )

    unbroken = ranks(1).run(train, command("a", 4))[0]
    assert (
        ranks(1).run(train, command("b", 2))[0] + ranks(1).run(train, command("b", 4))[0]
        == unbroken
    )


def test_ranks_stay_in_step_when_a_save_writes_no_file(data, ranks, tmp_path):
    nothing_to_write = "--no-last-checkpoints --disable-validation --update-freq 8"
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, nothing_to_write)
    assert len(ranks(2).run(train, command)[0]) == 6
    assert not list(tmp_path.iterdir())


def test_stock_fairseq_loads_a_stock_model_that_was_trained_sharded(data, ranks, stock, tmp_path):
    ranks(2).run(train, flags(data, tmp_path, PLUGIN, STOCK, SAVERS))
    saved = load(tmp_path)["model"]
    assert "encoder.layers.0.fc1_weight" not in saved
    loaded = stock(load_weights, tmp_path / "checkpoint_last.pt")
    torch.testing.assert_close(learnt(loaded), learnt(saved), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--encoder-ffn-embed-dim 8", "encoder.layers.0.fc1.weight has shape (24, 16)"),
        ("--langs en,de,fr", "vocabulary (67 symbols) is not this run's"),
        ("--freeze fc1", "--reset-optimizer"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, message, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--max-update 1")
    ranks(2).run(train, command)
    assert message in ranks(2).run(refusal, train, f"{command} {change}")[0]


def test_finetuning_takes_the_weights_alone(data, ranks, tmp_path):
    ranks(2).run(train, flags(data, tmp_path / "a", PLUGIN, OURS, SAVERS))
    finetune = f"--finetune-from-model {tmp_path}/a/checkpoint_last.pt --freeze encoder.layers"
    updates = ranks(2).run(train, flags(data, tmp_path / "b", PLUGIN, OURS, SAVERS, finetune))[0]

    assert len(updates) == 6
    before, after = (learnt(load(tmp_path / name)["model"]) for name in "ab")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith("encoder.layers")}


def test_a_checkpoint_of_format_1_resumes(data, ranks, tmp_path):
    fixture = REPO / "tests" / "fixtures" / "format_1.pt"
    options = (PLUGIN, OURS, SAVERS, "--encoder-layers 1 --decoder-layers 1 --max-update 4")
    unbroken = ranks(2).run(train, flags(data, tmp_path / "a", *options))[0]
    resumed = ranks(2).run(
        train, flags(data, tmp_path / "b", *options, f"--restore-file {fixture}")
    )
    assert_same_updates(resumed[0], unbroken[2:])


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_pickled_code_is_not_run(tmp_path):
    from fairseq import checkpoint_utils

    torch.save({"model": RunsCode(tmp_path / "ran")}, tmp_path / "model.pt")
    for read in (read_checkpoint, checkpoint_utils.load_checkpoint_to_cpu):
        with pytest.raises(CheckpointError, match=r"holds a pickled .*mkdir"):
            read(str(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 10, 500])
def test_a_truncated_file_is_named(keep, tmp_path):
    path = tmp_path / "cut.pt"
    torch.save({"model": {"weight": torch.ones(500)}}, path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=r"cut\.pt can't be read as a checkpoint"):
        read_checkpoint(path)


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"model": {}, "fsdp_mt": {"format_version": 99}}, tmp_path / "new.pt")
    with pytest.raises(CheckpointError, match="format version 99"):
        read_checkpoint(tmp_path / "new.pt")
