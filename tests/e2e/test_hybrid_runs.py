"""Training runs with hybrid sharding: their checkpoints, and a size that is refused."""

import shutil

import pytest

from tests.support.checkpoints import resave
from tests.support.compare import assert_same_bits, assert_same_updates, load
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, flags, refusal, train

HYBRID = "--shard-group-size 2"


def command(data, folder, *more):
    return flags(data, folder, PLUGIN, OURS, SAVERS, "--store-ema --ema-decay 0.8", *more)


@pytest.mark.parametrize("kind", ["", f"{SHARDED} --write-checkpoints-asynchronously"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, data, ranks, tmp_path):
    def run(name, until):
        options = f"{HYBRID} {kind} --dropout 0.2 --update-freq 2 --max-update {until}"
        return ranks(4).run(train, command(data, tmp_path / name, options))[0]

    assert run("a", 2) + run("a", 5) == run("b", 5)
    assert_same_bits(tmp_path / "a", tmp_path / "b")
    assert len(list(tmp_path.glob("a/checkpoint_last.shards/*"))) == (2 if kind else 0)


def test_other_layouts_resume_it_and_it_resumes_them(data, ranks, tmp_path):
    def run(size, name, *more):
        return ranks(size).run(train, command(data, tmp_path / name, *more))[0]

    first = run(4, "a", HYBRID, SHARDED, "--max-update 2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for size, layout in [(3, SHARDED), (4, HYBRID), (2, f"--shard-group-size 1 {SHARDED}")]:
        ranks(size).run(resave, command(data, tmp_path / "b", layout))
        assert load(tmp_path / "b")["cfg"]["distributed_training"]["distributed_world_size"] == size
        assert_same_bits(tmp_path / "b", tmp_path / "a")

    legs = first + run(4, "a", "--max-update 4") + run(4, "a", HYBRID)
    assert_same_updates(legs, run(1, "c", "--update-freq 4"))


def test_a_size_that_does_not_divide_the_ranks_is_refused(data, ranks, tmp_path):
    said = ranks(3).run(refusal, train, command(data, tmp_path, HYBRID))
    assert all("--shard-group-size 2 doesn't divide the number of ranks, 3" in s for s in said)
