"""The checkpoints of pipelined runs."""

import torch

from tests.support.compare import assert_same_updates, learnt, load
from tests.support.pipelines import PIPELINE, THREE_STAGES
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, train


def test_checkpoints_move_between_pipelined_sharded_and_plain_runs(data, ranks, stock, tmp_path):
    expected = stock(train, flags(data, tmp_path / "a", STOCK, "--update-freq 2 --max-update 14"))
    legs = [
        (1, THREE_STAGES),
        (2, f"{PLUGIN} {OURS} {SAVERS} --use-sharded-state"),
        (2, f"{PIPELINE} --pipeline-balance [4,4] --optimizer adam"),
        (2, f"{PLUGIN} {OURS} {SAVERS}"),
        (1, THREE_STAGES),
        (1, f"{PLUGIN} {STOCK}"),
        (1, THREE_STAGES),
    ]
    actual = []
    for size, options in legs:
        length = f"--update-freq {2 // size} --max-update {len(actual) + 2}"
        actual += ranks(size).run(train, flags(data, tmp_path / "b", options, length))[0]
    errors = [abs(a["loss"] / e["loss"] - 1) for a, e in zip(actual, expected, strict=True)]
    print(f"largest relative error of a loss: {max(errors):.1e}")
    assert_same_updates(actual, expected, rel=1e-5)


def test_a_resumed_pipeline_has_the_bits_of_an_unbroken_one(data, ranks, tmp_path):
    options = (THREE_STAGES, "--dropout 0.2 --decoder-layerdrop 0.3 --bf16 --store-ema")

    def until(name, update):
        command = flags(data, tmp_path / name, *options, f"--max-update {update}")
        return ranks(2).run(train, command)[0]

    assert until("a", 2) + until("a", 5) == until("b", 5)
    for part in (
        lambda state: learnt(state["model"]),
        lambda state: learnt(state["extra_state"]["ema"]),
        lambda state: state["last_optimizer_state"]["state"],
        lambda state: state["extra_state"]["val_loss"],
    ):
        torch.testing.assert_close(*(part(load(tmp_path / name)) for name in "ab"), rtol=0, atol=0)
