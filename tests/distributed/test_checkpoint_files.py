"""Runs from checkpoints that are damaged, old, foreign or unsafe."""

import argparse
import shutil

import pytest
import torch
from fairseq import checkpoint_utils

from fsdp_mt.errors import CheckpointError
from tests.support.checkpoints import beside_the_record
from tests.support.commands import REPO
from tests.support.compare import assert_same_updates, learnt, load, stored
from tests.support.ranks import Ranks
from tests.support.runs import (
    OURS,
    PLUGIN,
    SAVERS,
    SHARDED,
    STOCK,
    flags,
    load_weights,
    refusal,
    train,
    train_and_listen,
    train_with_stock_fsdp,
)

RUN = (PLUGIN, OURS, SAVERS, "--save-interval-updates 2 --disable-validation")


@pytest.fixture(scope="module")
def saved(data, ranks, tmp_path_factory):
    """For each kind, a save directory after 5 updates; and the first 7 updates."""
    folder = tmp_path_factory.mktemp("saved")
    for name, kind in (("full", ""), ("sharded", SHARDED)):
        ranks(2).run(train, flags(data, folder / name, *RUN, kind, "--max-update 5"))
    return folder, ranks(2).run(train, flags(data, folder / "long", *RUN, "--max-update 7"))[0]


def shard(folder, rank, name="checkpoint_last"):
    (path,) = (folder / f"{name}.shards").glob(f"*-rank{rank}.pt")
    return path


def overwrite(path, content):
    path.unlink()  # it may be a hard link
    path.write_bytes(content)
    return path


def flip_a_bit(path):
    """In the middle of a tensor, where nothing but a checksum can notice."""
    state, content = torch.load(path, weights_only=False), bytearray(path.read_bytes())
    tensor = max((state.get("slices") or state["model"]).values(), key=torch.numel)
    content[content.index(tensor.numpy().tobytes()) + 40] ^= 1
    return overwrite(path, content)


def remove(path):
    path.unlink()
    return path


def cut(path):
    return overwrite(path, path.read_bytes()[:5000])


DAMAGE = {
    "an older shard": (
        lambda f: overwrite(shard(f, 1), shard(f, 1, "checkpoint_1_2").read_bytes()),
        "belongs to another save or rank",
    ),
    "a duplicated shard": (
        lambda f: overwrite(shard(f, 1), shard(f, 0).read_bytes()),
        "belongs to another save or rank",
    ),
    "a truncated shard": (lambda f: cut(shard(f, 1)), "cut short"),
    "a missing shard": (lambda f: remove(shard(f, 0)), "is missing"),
    "a changed shard": (lambda f: flip_a_bit(shard(f, 1)), "doesn't match its checksum"),
    "a truncated file": (lambda f: cut(f / "checkpoint_last.pt"), "cut short"),
    "a missing file": (lambda f: remove(f / "checkpoint_last.pt"), "is missing"),
    "a changed file": (lambda f: flip_a_bit(f / "checkpoint_last.pt"), "match its checksum"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_and_the_newest_whole_one_is_resumed(name, saved, data, ranks, tmp_path):
    (origin, unbroken), (damage, reason) = saved, DAMAGE[name]
    folder = shutil.copytree(origin / ("sharded" if "shard" in name else "full"), tmp_path / "run")
    culprit = damage(folder)

    with pytest.raises(CheckpointError, match=culprit.name):  # as fairseq-generate opens it
        checkpoint_utils.load_checkpoint_to_cpu(str(folder / "checkpoint_last.pt"))
    command = flags(data, folder, *RUN, "--max-update 7")
    updates, warnings = ranks(2).run(train_and_listen, command)[0]
    assert str(culprit) in warnings
    assert reason in warnings
    assert "checkpoint_1_4.pt, the newest whole one" in warnings
    assert updates == unbroken[4:]


def test_without_a_whole_checkpoint_the_run_stops(saved, data, ranks, tmp_path):
    folder = shutil.copytree(saved[0] / "full", tmp_path / "run")
    names = [cut(path).name for path in beside_the_record(folder.iterdir())]
    for said in ranks(2).run(refusal, train, flags(data, folder, *RUN)):
        assert f"No checkpoint in {folder} is whole" in said
        assert [name for name in names if name not in said] == []


def test_both_kinds_hold_the_same_and_no_shard_holds_much_more_than_its_part(saved):
    full, sharded = saved[0] / "full", saved[0] / "sharded"
    torch.testing.assert_close(stored(sharded), stored(full), rtol=0, atol=0)
    weights = load_weights(sharded / "checkpoint_last.pt")
    torch.testing.assert_close(learnt(weights), stored(full)["weights"], rtol=0, atol=0)

    parts = [torch.load(shard(sharded, rank))["slices"].values() for rank in range(2)]
    first, second = (sum(tensor.numel() for tensor in part) for part in parts)
    assert first == pytest.approx(second, rel=0.01)
    assert all(tensor.is_meta for tensor in learnt(load(sharded)["model"]).values())


@pytest.mark.parametrize(
    "name", ["format_1.pt", "format_2.pt", "format_2_sharded.pt", "format_3.pt"]
)
@pytest.mark.quick
def test_a_checkpoint_of_each_format_resumes(name, data, ranks, tmp_path):
    fixture = REPO / "tests" / "fixtures" / name
    options = (PLUGIN, OURS, SAVERS, "--encoder-layers 1 --decoder-layers 1 --max-update 4")
    if name == "format_3.pt":
        options += ("--lang-tok-replacing-bos-eos --keep-source-eos",)
    unbroken = ranks(2).run(train, flags(data, tmp_path / "a", *options))[0]
    resumed = ranks(2).run(
        train, flags(data, tmp_path / "b", *options, f"--restore-file {fixture}")
    )
    assert_same_updates(resumed[0], unbroken[2:])


def test_stock_fairseq_loads_a_stock_model_that_was_trained_sharded(data, ranks, stock, tmp_path):
    ranks(2).run(train, flags(data, tmp_path, PLUGIN, STOCK, SAVERS))
    saved = load(tmp_path)["model"]
    assert "encoder.layers.0.fc1_weight" not in saved
    loaded = stock(load_weights, tmp_path / "checkpoint_last.pt")
    torch.testing.assert_close(learnt(loaded), learnt(saved), rtol=0, atol=0)


@pytest.fixture(scope="module")
def stock_fsdp():
    pool = Ranks(2)
    yield lambda command, as_on_a_gpu=True: pool.run(train_with_stock_fsdp, command, as_on_a_gpu)[0]
    pool.close()


STOCK_FSDP = f"{STOCK} --ddp-backend fully_sharded --min-params-to-wrap 0 --max-update 2"


@pytest.mark.parametrize("kind", ["", SHARDED], ids=["full", "sharded"])
def test_a_checkpoint_of_stock_fsdp_resumes(kind, data, ranks, stock, stock_fsdp, tmp_path):
    expected = stock(train, flags(data, tmp_path / "a", STOCK, "--update-freq 2 --max-update 5"))
    actual = stock_fsdp(flags(data, tmp_path / "b", STOCK_FSDP, kind))
    command = flags(data, tmp_path / "b", PLUGIN, OURS, SAVERS, "--max-update 5")
    assert_same_updates(actual + ranks(2).run(train, command)[0], expected)


def test_moments_that_stock_fsdp_has_corrupted_are_refused(data, ranks, stock_fsdp, tmp_path):
    stock_fsdp(flags(data, tmp_path, STOCK_FSDP), as_on_a_gpu=False)
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS)
    assert "one of Adam's moments as both" in ranks(2).run(refusal, train, command)[0]
    assert len(ranks(2).run(train, f"{command} --reset-optimizer")[0]) == 6


def test_mixed_shards_of_stock_fsdp_are_refused(data, stock_fsdp, tmp_path):
    stock_fsdp(flags(data, tmp_path, STOCK_FSDP, SHARDED, "--save-interval-updates 1"))
    shutil.copy(tmp_path / "checkpoint_1_1-shard1.pt", tmp_path / "checkpoint_last-shard1.pt")
    with pytest.raises(CheckpointError, match=r"checkpoint_last-shard1\.pt belongs to another"):
        checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "checkpoint_last-shard0.pt"))


def test_a_trusted_file_may_hold_anything(saved, data, ranks, tmp_path):
    state = load(saved[0] / "full")
    torch.save(state | {"note": range(3)}, tmp_path / "checkpoint_last.pt")
    command = flags(data, tmp_path, *RUN, "--max-update 7")
    assert "add --trust-checkpoint" in ranks(2).run(refusal, train, command)[0]
    assert ranks(2).run(train, f"{command} --trust-checkpoint")[0] == saved[1][5:]


@pytest.mark.parametrize("option", ["adaptive_softmax_cutoff", "user_dir"])
def test_no_stored_option_runs_code(option, saved, tmp_path):
    marker, state = tmp_path / "ran", load(saved[0] / "full")
    code = f"__import__('os').mkdir({str(marker)!r})"
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin" / "__init__.py").write_text(code)
    value = str(tmp_path / "plugin") if option == "user_dir" else code
    state["cfg"]["model"] = argparse.Namespace(**vars(state["cfg"]["model"]) | {option: value})
    state["cfg"]["common"]["user_dir"] = str(tmp_path / "plugin")
    torch.save(state, tmp_path / "model.pt")

    if option == "user_dir":
        opened = checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "model.pt"))
        assert (opened["cfg"].common.user_dir, opened["cfg"].model.user_dir) == (None, None)
    else:
        with pytest.raises(CheckpointError, match=f"{option} .* Only literal values"):
            load_weights(tmp_path / "model.pt")
    assert not marker.exists()
