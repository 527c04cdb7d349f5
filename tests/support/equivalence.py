"""Holds a mix of memory savers to the gradients and weights of its reference."""

import pytest
import torch

from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.mixes import Mix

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
    assert ("decoder.output_projection.bias" in weights) == mix.marian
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


def hybrid(seed, **fixed):
    """Two groups of two ranks, or now and then three groups of one."""
    size, group = (3, 1) if seed % 4 == 3 else (4, 2)
    return Mix.draw(seed, ranks=size, shard_group_size=group, **fixed)
