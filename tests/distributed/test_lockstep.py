"""Ranks that run a sharded model unequally often."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fsdp_mt.distributed import collectives
from fsdp_mt.errors import ShardingError
from fsdp_mt.sharding import FullyShardedDataParallel, lockstep
from tests.support.ranks import rank_and_size

LAYER_BYTES = 4 * (6 * 6 + 6)


def run_unevenly(held_bytes):
    """Rank r runs 2r passes. Returns its count of gathers, and the most layers that it held."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    first, *rest = copy.deepcopy(plain)
    layers = [FullyShardedDataParallel(layer, compute_device="cpu") for layer in rest]
    model = FullyShardedDataParallel(nn.Sequential(first, *layers), compute_device="cpu")
    gather, held = collectives.all_gather, []

    def counting(*args):
        sizes = [layer._shards[0]._full.untyped_storage().nbytes() for layer in layers]
        held.append(sum(map(bool, sizes)))
        gather(*args)

    with (
        mock.patch.object(collectives, "all_gather", counting),
        mock.patch.object(lockstep, "HELD_BYTES", held_bytes),
        lockstep.lockstep(model),
    ):
        for _ in range(2 * rank_and_size()[0]):
            x = expected = torch.randn(2, 6)
            for ours, theirs in zip([first, *layers], plain, strict=True):
                x, expected = ours(x), theirs(expected)
            assert torch.equal(x, expected)

    with pytest.raises(ShardingError, match="outside its FSDP unit"):
        first(torch.ones(6))
    assert not any(layer._shards[0]._full.untyped_storage().nbytes() for layer in layers)
    return len(held), max(held)


@pytest.mark.parametrize(
    ("room", "gathers", "most_held"), [(0, 1 + 4 * 3, 1), (1, 2 + 4 * 2, 2), (3, 4, 3)]
)
def test_ranks_share_gathers_and_hold_only_what_there_is_room_for(room, gathers, most_held, ranks):
    assert ranks(3).run(run_unevenly, room * LAYER_BYTES) == [(gathers, most_held)] * 3
