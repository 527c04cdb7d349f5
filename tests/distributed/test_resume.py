"""Stopped runs go on as if they had not been, from either kind of checkpoint and on any layout."""

import collections
import shutil
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import beside_the_record, resave
from tests.support.compare import assert_same_bits, assert_same_updates, load, stored
from tests.support.runs import (
    OURS,
    PLUGIN,
    SAVERS,
    SHARDED,
    STOCK,
    flags,
    refusal,
    train,
    train_and_listen,
)

UPDATES_IN_EPOCH = 15  # on 2 ranks
KINDS = pytest.mark.parametrize("kind", ["", SHARDED], ids=["full", "sharded"])


@KINDS
@pytest.mark.parametrize("resharding", ["", "--no-reshard-after-forward"], ids=["reshard", "keep"])
def test_a_stop_in_an_epoch_or_at_its_end_changes_no_bit(kind, resharding, data, ranks, tmp_path):
    options = (PLUGIN, OURS, SAVERS, kind, resharding, "--dropout 0.2 --update-freq 3")

    def run(name, *more):
        return ranks(2).run(train, flags(data, tmp_path / name, *options, *more))[0]

    unbroken = run("a", "--max-update 14")
    legs = run("b", "--max-update 2")
    assert load(tmp_path / "b")["extra_state"]["train_iterator"]["iterations_in_epoch"] == 6
    legs += run("b", "--max-update 14 --max-epoch 1")
    assert load(tmp_path / "b")["extra_state"]["train_iterator"]["iterations_in_epoch"] == 0
    assert 2 < len(legs) < 12
    legs += run("b", "--max-update 14")

    assert legs == unbroken
    assert_same_bits(tmp_path / "b", tmp_path / "a")
    assert (tmp_path / "b" / "checkpoint_last.shards").exists() == bool(kind)


@pytest.mark.parametrize(
    "options",
    [
        f"{SAVERS} --bf16 --store-ema --decoder-layerdrop 0.3",
        f"{SAVERS} {SHARDED} --bf16 --store-ema --write-checkpoints-asynchronously",
        f"{SAVERS} --fp16 --freeze embed_tokens --not-fsdp-flatten-parameters",
        f"{SAVERS} {SHARDED} --fp16 --fp16-scale-window 2 --fp16-init-scale 4 --freeze fc1",
        "--ddp-backend legacy_ddp --bf16",
        "--lr-scheduler reduce_lr_on_plateau --lr-patience 1 --lr-threshold 0.9 --update-freq 8",
        "--virtual-epoch-size 100 --virtual-data-size 300",
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(options, data, ranks, tmp_path):
    options = (PLUGIN, OURS, "--ddp-backend legacy_ddp --dropout 0.2 --update-freq 2", options)
    at_an_end = "--max-epoch 2" if "plateau" in options[-1] else "--max-update 5"
    command = [flags(data, tmp_path / name, *options, "--max-update 12") for name in "ab"]
    unbroken = ranks(2).run(train, command[0])[0]
    first = ranks(2).run(train, f"{command[1]} {at_an_end}")[0]
    second = ranks(2).run(train, command[1])[0]

    assert first + second == unbroken
    assert_same_bits(tmp_path / "b", tmp_path / "a")


def targets_of(command):
    from fairseq.tasks import FairseqTask

    seen, step = collections.Counter(), FairseqTask.train_step

    def record(task, sample, **rest):
        if not rest["ignore_grad"]:
            seen.update(tuple(row[row != 1].tolist()) for row in sample["target"])
        return step(task, sample, **rest)

    with mock.patch.object(FairseqTask, "train_step", record):
        train(command)
    return seen


def sentences(pool, command):
    """How often the ranks train on each target sentence. Sampling repeats some in an epoch."""
    return sum(pool.run(targets_of, command), collections.Counter())


@pytest.fixture(scope="module")
def epoch(data, ranks, tmp_path_factory):
    once = "--max-update 0 --max-epoch 1 --no-save"
    return sentences(ranks(1), flags(data, tmp_path_factory.mktemp("epoch"), PLUGIN, OURS, once))


LAYOUTS = {
    "one rank": (1, SAVERS),
    "three ranks": (3, f"{SAVERS} {SHARDED}"),
    "smaller batches": (2, f"{SAVERS} --max-tokens 50"),
    "batches by count": (2, "--ddp-backend fully_sharded --batch-size 5"),
    "unflattened": (2, f"--ddp-backend fully_sharded --not-fsdp-flatten-parameters {SHARDED}"),
    "legacy_ddp": (2, "--ddp-backend legacy_ddp --max-tokens 130"),
    "one plain process": (1, "--optimizer adam"),
}


@pytest.fixture(scope="module", params=["", SHARDED], ids=["full", "sharded"])
def mid_epoch(request, data, ranks, tmp_path_factory):
    """A save directory after 3 updates on 2 ranks, and the samples that they have seen."""
    folder = tmp_path_factory.mktemp("mid_epoch")
    command = flags(data, folder, PLUGIN, OURS, SAVERS, request.param, "--store-ema --max-update 3")
    return folder, sentences(ranks(2), command)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_takes_over_the_state_and_the_epoch(
    layout, mid_epoch, epoch, data, ranks, tmp_path
):
    (origin, seen), (size, options) = mid_epoch, LAYOUTS[layout]
    folder = shutil.copytree(origin, tmp_path / "run")
    command = flags(data, folder, PLUGIN, OURS, options, "--store-ema --max-update 0 --max-epoch 1")

    ranks(size).run(resave, command)
    assert load(folder)["cfg"]["distributed_training"]["distributed_world_size"] == size
    assert_same_bits(folder, origin)

    assert 0 < seen.total() < epoch.total()
    assert seen + sentences(ranks(size), command) == epoch


def test_an_epoch_on_many_layouts_has_each_sample_once(epoch, data, ranks, tmp_path):
    seen = collections.Counter()
    for size, tokens, until in [(2, 90, 2), (3, 40, 4), (3, 40, 5), (1, 120, 7), (2, 90, 0)]:
        limits = f"--max-tokens {tokens} --max-update {until} --max-epoch 1"
        seen += sentences(ranks(size), flags(data, tmp_path, PLUGIN, OURS, SAVERS, limits))
    assert seen == epoch


@pytest.mark.quick
def test_sharded_state_can_be_added_and_dropped(data, ranks, tmp_path):
    def run(name, *more):
        return ranks(2).run(train, flags(data, tmp_path / name, PLUGIN, OURS, SAVERS, *more))[0]

    legs = run("b", "--max-update 2") + run("b", SHARDED, "--max-update 4") + run("b")
    assert legs == run("a")
    assert not (tmp_path / "b" / "checkpoint_last.shards").exists()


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
    assert not beside_the_record(tmp_path.iterdir())


def test_the_best_score_and_the_patience_outlast_a_stop(data, ranks, tmp_path):
    never_better = "--maximize-best-checkpoint-metric --patience 3 --save-interval-updates 1"
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, SHARDED, never_better)
    assert len(ranks(2).run(train, f"{command} --max-update 3")[0]) == 3
    assert len(ranks(2).run(train, f"{command} --max-update 20")[0]) == 1
    assert_same_bits(tmp_path / "checkpoint_best.pt", tmp_path / "checkpoint_1_1.pt")


@pytest.mark.parametrize(
    ("change", "messages"),
    [
        ("--encoder-ffn-embed-dim 8", ["encoder.layers.0.fc1.weight has shape (24, 16)"]),
        (
            "--decoder-attention-heads 4 --activation-fn gelu --langs en,de,fr",
            [
                "--decoder-attention-heads is 2 there and 4 here",
                "--activation-fn is relu there and gelu here",
                "vocabulary (67 symbols) is not this run's",
            ],
        ),
        ("--encoder-langtok tgt", ["--encoder-langtok is src there and tgt here"]),
        ("--freeze fc1", ["--reset-optimizer"]),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, messages, mid_epoch, data, ranks):
    command = flags(data, mid_epoch[0], PLUGIN, OURS, SAVERS, change)
    said = ranks(2).run(refusal, train, command)[0]
    assert [message for message in messages if message not in said] == []


def test_finetuning_takes_the_weights_alone(mid_epoch, data, ranks, tmp_path):
    finetune = f"--finetune-from-model {mid_epoch[0]}/checkpoint_last.pt --freeze encoder.layers"
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, finetune)
    assert len(ranks(3).run(train, f"{command} --max-update 4")[0]) == 4
    assert len(ranks(3).run(train, command)[0]) == 2, "the second time, it resumes its own"

    before, after = (stored(folder)["weights"] for folder in (mid_epoch[0], tmp_path))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith("encoder.layers")}


@pytest.mark.parametrize("reset", ["", "--reset-optimizer", "--reset-dataloader"])
def test_restoring_a_file_with_resets(reset, mid_epoch, epoch, data, ranks, tmp_path):
    origin, seen = mid_epoch
    restore = f"--restore-file {origin}/checkpoint_last.pt --reset-meters --reset-lr-scheduler"
    until = "--max-update 0 --max-epoch 1"
    rest = sentences(ranks(2), flags(data, tmp_path, PLUGIN, OURS, SAVERS, restore, reset, until))

    assert rest == (epoch if "dataloader" in reset else epoch - seen)
    steps = {state["step"] for state in stored(tmp_path)["optimizer"].values()}
    assert steps == {UPDATES_IN_EPOCH + {"": 0, "--reset-optimizer": -3}.get(reset, 3)}


def test_a_checkpoint_without_optimizer_state_says_what_is_lost(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, SHARDED, "--max-update 2")
    ranks(2).run(train, f"{command} --no-save-optimizer-state")
    updates, warnings = ranks(2).run(train_and_listen, command)[0]
    assert len(updates) == 2
    assert "has no optimizer state" in warnings


def test_without_last_checkpoints_the_newest_is_resumed(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--save-interval-updates 2 --disable-validation")
    legs = ["--max-update 2", *(f"--no-last-checkpoints --max-update {n}" for n in (6, 8))]
    assert [len(ranks(1).run(train, f"{command} {leg}")[0]) for leg in legs] == [2, 4, 2]


def test_restoring_over_a_runs_own_checkpoints_is_warned_of(mid_epoch, data, ranks, tmp_path):
    restore = f"--restore-file {mid_epoch[0]}/checkpoint_last.pt --max-update 4"
    command = flags(data, tmp_path, PLUGIN, OURS, restore)
    warnings = [ranks(1).run(train_and_listen, command)[0][1] for _ in range(2)]
    assert ["--continue-once" in text for text in warnings] == [False, True]


def test_finetuning_may_change_what_no_shape_shows(mid_epoch, data, ranks, tmp_path):
    finetune = f"--finetune-from-model {mid_epoch[0]}/checkpoint_last.pt --activation-fn gelu"
    command = flags(data, tmp_path, PLUGIN, OURS, finetune, "--max-update 1")
    assert "is relu there and gelu here" in ranks(1).run(train_and_listen, command)[0][1]


def test_a_remainder_that_is_to_be_skipped_ends_the_epoch(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--skip-remainder-batch")
    ranks(2).run(train, f"{command} --max-update {UPDATES_IN_EPOCH - 2}")
    ranks(2).run(train, f"{command} --max-update {UPDATES_IN_EPOCH - 1} --update-freq 3")
    assert load(tmp_path)["extra_state"]["train_iterator"]["epoch"] == 2


def test_steps_that_were_counted_by_group_as_in_apex_resume(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS)
    unbroken = ranks(2).run(train, f"{command} --no-save")[0]
    ranks(2).run(train, f"{command} --max-update 3")
    state = load(tmp_path)
    (step,) = {each.pop("step") for each in state["last_optimizer_state"]["state"].values()}
    state["last_optimizer_state"]["param_groups"][0].update(step=step, bias_correction=True)
    torch.save(state, tmp_path / "checkpoint_last.pt")
    assert ranks(2).run(train, command)[0] == unbroken[3:]
