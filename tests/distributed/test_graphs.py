"""`--cuda-graph`. On a CPU, an eager call takes the place of the replay."""

import itertools
import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import mixes
from tests.support.compare import assert_same_updates, relative_error
from tests.support.equivalence import check
from tests.support.logs import logged
from tests.support.mixes import GRAPH
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, refusal, train, train_and_listen

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.essential])]


def pool(ranks, mix):
    return ranks(mix.ranks, "nccl" if mix.device == "cuda" else "gloo")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "more",
    [
        {"precision": "bf16", "offload_weights": True, "our_adam": True},
        {"ranks": 2, "missing_batches": 1, "freeze": r"layers\.1\.fc1|\.bias"},
        {"longest": 16, "seed": 1, "policy": "selective"},
    ],
)
def test_graphs_give_the_references_gradients(more, device, ranks, stock):
    seen = check(replace(GRAPH, device=device, **more), ranks, stock)
    assert seen["graph checks"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_with_dropout_a_graph_is_right_with_and_without_recomputation(device, ranks):
    mix = replace(GRAPH, device=device, dropout=0.3)
    replayed, _, seen = pool(ranks, mix).run(mixes.sharded, mix)[0]
    kept, _, _ = pool(ranks, mix).run(mixes.sharded, replace(mix, policy=None))[0]
    assert seen["graph checks"] == 1
    assert max(map(relative_error, replayed, kept)) < 1e-5


def gradients_with_a_wrong_graph(mix):
    """The graph has a factor that Python had only while it was captured."""
    from fsdp_mt.graphs.graph import Graph

    trainer, factor = mixes.build_trainer(mix), [1.0]
    trainer.model.decoder.layer_norm.register_forward_hook(lambda _, __, x: x * factor[0])

    def stale_capture(graph, *args, capture=Graph.__init__):
        calls = itertools.count()

        def work():
            factor[0] = 2.0 if next(calls) else 1.0
            results = args[0]()
            factor[0] = 1.0
            return results

        capture(graph, work, *args[1:])

    gradients, logger = mixes.gradients_at_each_step(trainer), logging.getLogger("fsdp_mt")
    with (
        mock.patch.object(Graph, "__init__", stale_capture),
        mock.patch.object(logger.getChild("graphs.micro_batch"), "error") as error,
    ):
        for update in range(mixes.UPDATES):
            trainer.train_step(mixes.local_batches(mix, update))
    return gradients, [call.args[0] for call in error.call_args_list]


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_graph_is_reported_and_never_used(device, ranks, stock):
    mix = replace(GRAPH, device=device)
    actual, (message,) = pool(ranks, mix).run(gradients_with_a_wrong_graph, mix)[0]
    assert message.startswith("THE CUDA GRAPH IS WRONG")
    assert max(map(relative_error, actual, stock(mixes.reference, mix)[0])) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_the_log_has_each_replays_own_values_and_the_eager_share(device, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--update-freq 3 --no-save")
    expected = ranks(1).run(logged, f"{command} --max-update 4")[0]
    command = command if device == "cpu" else command.replace(" --cpu ", " ", 1)
    actual = ranks(1).run(logged, f"{command} --max-update 4 --cuda-graph")[0]
    assert_same_updates(actual["updates"], expected["updates"])
    for key in ("loss_en-de", "loss_en-fr"):
        assert actual["train"][0][key] == pytest.approx(expected["train"][0][key], abs=1.1e-3)
    assert actual["train"][0]["eager"] == 1 / 4, "the check comes at the start of an update"
    assert ("mfu" in actual["train"][0]) == (device == "cuda")


def test_without_cuda_the_flag_says_what_it_does(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--cuda-graph --max-update 1 --no-save")
    assert (
        "an eager call in the place of each replay" in ranks(1).run(train_and_listen, command)[0][1]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{OURS}", "--cuda-graph works on FSDP's units"),
        (f"{STOCK} {SAVERS}", "--cuda-graph needs layers that keep a row's sentences apart"),
        (f"{OURS} {SAVERS} --decoder-layerdrop 0.1", "can't have --decoder-layerdrop"),
        (f"{OURS} {SAVERS} --offload-activations", "can't capture --offload-activations"),
        (f"{OURS} {SAVERS} --keep-on-device shards", "needs --keep-on-device whole"),
        (f"{OURS} {SAVERS} --criterion label_smoothed_cross_entropy", "Use --criterion fused_"),
    ],
)
def test_what_cannot_be_captured_is_refused(options, message, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, options, "--cuda-graph")
    assert message in ranks(1).run(refusal, train, command)[0]


def gradients_without_memory_for_the_check(mix):
    from fsdp_mt.graphs.graph import Graph

    trainer = mixes.build_trainer(mix)
    gradients = mixes.gradients_at_each_step(trainer)
    with mock.patch.object(Graph, "replay", side_effect=torch.OutOfMemoryError("out of memory")):
        for update in range(mixes.UPDATES):
            trainer.train_step(mixes.local_batches(mix, update))
    return gradients


def test_a_check_that_runs_out_of_memory_costs_no_update(ranks, stock):
    actual = ranks(1).run(gradients_without_memory_for_the_check, GRAPH)[0]
    for gradient, expected in zip(actual, stock(mixes.reference, GRAPH)[0], strict=True):
        assert relative_error(gradient, expected) < 1e-5
