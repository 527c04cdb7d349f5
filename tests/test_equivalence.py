"""No memory saver changes the gradient. Set MIXES to draw more than the usual 60 mixes."""

import os
from dataclasses import replace

import pytest
import torch

from tests import mixes
from tests.compare import relative_error
from tests.mixes import FROZEN, Mix

BOUNDS = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}


def check(mix, ranks, stock):
    backend = "nccl" if mix.device == "cuda" else "gloo"
    results = ranks(mix.ranks, backend).run(mixes.sharded, mix)
    gradients, weights, seen = results[0]
    expected_gradients, expected_weights = stock(mixes.reference, mix)

    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert relative_error(actual, expected) < BOUNDS[mix.precision]
    assert relative_error(weights, expected_weights) < BOUNDS[mix.precision]

    if mix.resumed_keep:
        resumed = seen["resumed gradients"]
        assert relative_error(resumed, expected_gradients[-1]) < BOUNDS[mix.precision]

    size = mix.shard_group_size or mix.ranks
    shards = [counts["shard"] for _, _, counts in results]
    assert len(set(shards)) == size
    assert shards == shards[:size] * (mix.ranks // size), "the replicas have the same bits"

    # The savers were really on.
    elements = sum(tensor.numel() for tensor in weights.values())
    assert seen["units"] == 1 + 2 * mixes.LAYERS
    assert seen["local elements"] == pytest.approx(elements / size, rel=0.02)
    if not (mix.graph and mix.device == "cuda"):  # where a replay calls no hook
        assert seen["replays"] == mixes.expected_replays(mix, seen["graph checks"])
    is_summed = mix.accumulation > 1 and any(gradients)
    assert bool(seen["whole sums"]) == (is_summed and mix.keep == "whole")
    assert bool(seen["shard sums"]) == (is_summed and mix.keep == "shards" and mix.offload_weights)
    # A second forward pass is on other tokens than those that were packed.
    assert seen["passes in rows"] == bool(mix.row_width) * seen["passes"] / mix.forwards
    assert bool(seen["host gradients"]) == mix.offload_weights
    if seen["replays"]:
        assert bool(seen["host activations"]) == mix.offload_activations
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[mix.precision]
    assert seen[str(dtype)] == seen["calls"] + seen["replays"]
    return seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("MIXES", 60))))
def test_any_mix_gives_the_gradients_of_one_plain_process(seed, ranks, stock):
    check(Mix.draw(seed), ranks, stock)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("seed", range(2000, 2004))
def test_16_bit_mixes_stay_within_their_bounds(seed, precision, ranks, stock):
    check(Mix.draw(seed, precision=precision), ranks, stock)


def hybrid(seed, **fixed):
    """Two groups of two ranks, or now and then three groups of one."""
    size, group = (3, 1) if seed % 4 == 3 else (4, 2)
    return Mix.draw(seed, ranks=size, shard_group_size=group, **fixed)


@pytest.mark.parametrize(
    ("seed", "precision"),
    [*((seed, "fp32") for seed in range(3000, 3012)), (3012, "bf16"), (3013, "fp16")],
)
def test_hybrid_sharding_with_any_mix(seed, precision, ranks, stock):
    check(hybrid(seed, precision=precision), ranks, stock)


FAULTS_OF_THE_STOCK_STACK = {
    "accumulation with offloaded gradients": Mix(offload_weights=True, accumulation=4),
    "skipped layers": Mix(our_model=False, layerdrop=0.5),
    "parameters that only some updates use": Mix(seed=38, layerdrop=0.7),
    "frozen embeddings": Mix(our_model=False, freeze="embed_tokens"),
    "a frozen layer": Mix(our_model=False, freeze=FROZEN[1]),
    "a frozen root": Mix(our_model=False, freeze=FROZEN[-1]),
    "recomputation outside the wrapper": Mix(recompute_outside=True),
    "two forwards without resharding": Mix(forwards=2, reshard=False),
    "a dummy last batch": Mix(accumulation=2, missing_batches=1),
    "unflattened parameters": Mix(flatten=False),
    "one process": Mix(ranks=1, offload_weights=True, accumulation=2),
}


@pytest.mark.parametrize("name", FAULTS_OF_THE_STOCK_STACK)
def test_fault_of_the_stock_stack(name, ranks, stock):
    check(FAULTS_OF_THE_STOCK_STACK[name], ranks, stock)


def test_the_case_of_unused_parameters_has_some():
    mix = FAULTS_OF_THE_STOCK_STACK["parameters that only some updates use"]
    decoder_runs = [bool(mix.kept_layers(update, 1)) for update in range(mixes.UPDATES)]
    assert decoder_runs[0]
    assert not all(decoder_runs)


@pytest.mark.parametrize(("our_model", "precision"), [(True, "bf16"), (False, "fp32")])
def test_with_dropout_every_policy_gives_the_same_bits(our_model, precision, ranks):
    plain = Mix(our_model=our_model, precision=precision, dropout=0.3, policy=None)
    expected, _, _ = ranks(2).run(mixes.sharded, plain)[0]
    without_dropout, _, _ = ranks(2).run(mixes.sharded, replace(plain, dropout=0))[0]
    assert relative_error(expected[0], without_dropout[0]) > 0.1

    for policy in ("all", "every:2", "selective"):
        for outside in (False, True):
            mix = replace(
                plain, policy=policy, recompute_outside=outside, offload_activations=outside
            )
            actual, _, seen = ranks(2).run(mixes.sharded, mix)[0]
            assert seen["replays"] == mixes.expected_replays(mix) > 0
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.essential
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("seed", range(100, 104))
def test_any_mix_on_one_gpu(seed, precision, ranks, stock):
    rows = {"our_model": True, "row_width": 16, "longest": 40} if seed % 2 else {}
    mix = Mix.draw(seed, device="cuda", precision=precision, ranks=1, **rows)
    check(replace(mix, our_adam=mix.offload_weights), ranks, stock)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("seed", range(10))
def test_any_mix_on_gpus(seed, precision, ranks, stock):
    mix = Mix.draw(seed, device="cuda", precision=precision)
    check(replace(mix, our_adam=mix.offload_weights), ranks, stock)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("seed", range(3000, 3008))
def test_hybrid_sharding_on_gpus(seed, precision, ranks, stock):
    mix = hybrid(seed, device="cuda", precision=precision)
    check(replace(mix, our_adam=mix.offload_weights), ranks, stock)


@pytest.mark.gpu
def test_accumulation_with_offloaded_gradients_on_a_gpu(ranks, stock):
    check(Mix(device="cuda", ranks=1, offload_weights=True, accumulation=4), ranks, stock)


def gradients_with_a_tensor_for_the_sample_size(mix):
    trainer = mixes.build_trainer(mix)
    forward = trainer.criterion.forward

    def counting_on_the_device(model, sample):
        loss, size, log = forward(model, sample)
        return loss, torch.tensor(size), log

    trainer.criterion.forward = counting_on_the_device
    gradients = mixes.gradients_at_each_step(trainer)
    for update in range(mixes.UPDATES):
        trainer.train_step(mixes.local_batches(mix, update))
    return gradients


def test_a_rank_of_dummies_sums_a_tensor_if_the_others_do(ranks, stock):
    mix = Mix(missing_batches=1)
    actual = ranks(2).run(gradients_with_a_tensor_for_the_sample_size, mix)[0]
    assert max(map(relative_error, actual, stock(mixes.reference, mix)[0])) < BOUNDS["fp32"]
