"""No memory saver changes the gradient. Set MIXES to draw more than the usual 60 mixes."""

import os
from dataclasses import replace

import pytest
import torch

from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.equivalence import BOUNDS, check, hybrid
from tests.support.mixes import FROZEN, Mix

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.quick] * (seed < 6))
    for seed in range(int(os.environ.get("MIXES", 60)))
]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_mix_gives_the_gradients_of_one_plain_process(seed, ranks, stock):
    check(Mix.draw(seed), ranks, stock)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("seed", range(2000, 2004))
def test_16_bit_mixes_stay_within_their_bounds(seed, precision, ranks, stock):
    check(Mix.draw(seed, precision=precision), ranks, stock)


@pytest.mark.parametrize(
    ("seed", "precision"),
    [*((seed, "fp32") for seed in range(3000, 3012)), (3012, "bf16"), (3013, "fp16")],
)
def test_hybrid_sharding_with_any_mix(seed, precision, ranks, stock):
    check(hybrid(seed, precision=precision), ranks, stock)


@pytest.mark.parametrize(
    ("seed", "precision"),
    [*((seed, "fp32") for seed in range(4000, 4004)), (4004, "bf16"), (4005, "fp16")],
)
def test_opus_mts_layout_with_any_mix(seed, precision, ranks, stock):
    check(Mix.draw(seed, our_model=True, marian=True, precision=precision), ranks, stock)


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


@pytest.mark.parametrize(
    ("our_model", "precision"), [(True, "bf16"), (True, "fp32"), (False, "fp32")]
)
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
