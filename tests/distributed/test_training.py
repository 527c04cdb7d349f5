"""Whole runs on CPU ranks, against stock fairseq in one plain process."""

import pytest
import torch

from tests.support.compare import assert_same_updates, learnt, load, relative_error
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, train


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, f"{OURS} {SAVERS}"),
        (2, f"{OURS} {SAVERS} --offload-activations"),
        (3, f"{OURS} {SAVERS}"),
        (2, f"{STOCK} --ddp-backend fully_sharded"),
        (2, f"{OURS} --ddp-backend legacy_ddp --checkpoint-activations"),
        (2, f"{STOCK} --ddp-backend pytorch_ddp"),
    ],
)
def test_a_run_over_an_epochs_end_equals_the_reference(size, options, data, ranks, stock, tmp_path):
    length = "--max-update 12 --store-ema --ema-decay 0.8"
    expected = stock(train, flags(data, tmp_path / "stock", STOCK, length, "--update-freq 6"))
    ours = flags(data, tmp_path / "ours", PLUGIN, options, length, f"--update-freq {6 // size}")
    assert_same_updates(ranks(size).run(train, ours)[0], expected)

    theirs, mine = load(tmp_path / "stock"), load(tmp_path / "ours")
    assert mine["extra_state"]["train_iterator"]["epoch"] > 1
    assert mine["extra_state"]["val_loss"] == pytest.approx(
        theirs["extra_state"]["val_loss"], abs=2e-3
    )
    assert relative_error(learnt(mine["model"]), learnt(theirs["model"])) < 1e-4
    average, stock_average = (learnt(state["extra_state"]["ema"]) for state in (mine, theirs))
    assert relative_error(average, learnt(mine["model"])) > 1e-3
    # Stock fairseq's average lacks the final norms, and decays a tied weight once for each name.
    layers = [{n: t for n, t in x.items() if ".layers." in n} for x in (average, stock_average)]
    assert relative_error(*layers) < 1e-4


@pytest.mark.parametrize("backend", ["fully_sharded", "legacy_ddp"])
def test_16_bit_training_on_cpu_ranks_follows_fp32(backend, data, ranks, tmp_path):
    options = (PLUGIN, OURS, f"--ddp-backend {backend} --no-save")
    exact = ranks(2).run(train, flags(data, tmp_path, *options))[0]
    for precision in ("--bf16", "--fp16 --fp16-init-scale 16"):
        rounded = ranks(2).run(train, flags(data, tmp_path, *options, precision))[0]
        assert_same_updates(rounded, exact, rel=2e-2)
        assert rounded != exact


def test_an_overflow_in_fp16_drops_the_update_and_lowers_the_scale(data, ranks, tmp_path):
    options = (PLUGIN, OURS, SAVERS, "--fp16", f"--fp16-init-scale {2**17}")
    assert len(ranks(2).run(train, flags(data, tmp_path, *options))[0]) == 6
    saved = load(tmp_path)
    assert saved["last_optimizer_state"]["loss_scale"] < 2**17
    assert all(tensor.isfinite().all() for tensor in learnt(saved["model"]).values())


def gather_objects():
    import fairseq_plugins  # noqa: F401, I001
    from fairseq.distributed import utils

    rank = torch.distributed.get_rank()
    return utils.all_gather_list({"rank": rank}), utils.broadcast_object(
        range(rank + 1), 0, utils.get_global_group()
    )


def test_fairseq_sends_objects_between_cpu_ranks(ranks):
    assert ranks(2).run(gather_objects) == [([{"rank": 0}, {"rank": 1}], range(1))] * 2
