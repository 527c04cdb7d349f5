"""No memory saver changes the gradient on CUDA and NCCL."""

from dataclasses import replace

import pytest

from tests.support.equivalence import BOUNDS, check, hybrid
from tests.support.mixes import Mix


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
