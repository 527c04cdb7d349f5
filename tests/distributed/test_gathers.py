"""When a unit is gathered and freed, and what the trace says of it."""

from unittest import mock

import pytest

from fsdp_mt.distributed import collectives
from fsdp_mt.sharding import FullyShardedDataParallel as Fsdp
from tests.support.mixes import units_of
from tests.support.nets import ORDERS, Net, inputs, sharded_net
from tests.support.traces import tracing


def count_collectives(order, reshard):
    model = sharded_net(order, reshard_after_forward=reshard)
    with (
        mock.patch.object(collectives, "_all_gather", wraps=collectives._all_gather) as gather,
        tracing() as lines,
    ):
        model(inputs(0)).sum().backward()
    return gather.call_count, lines


@pytest.mark.parametrize(("reshard", "gathers"), [(True, 1 + 2 * 3), (False, 1 + 3)])
@pytest.mark.parametrize("order", ORDERS)
def test_recomputation_costs_no_all_gather(order, reshard, gathers, ranks):
    count, lines = ranks(2).run(count_collectives, order, reshard)[0]
    assert count == gathers == sum("all-gather" in line for line in lines)
    assert sum("reduce-scatter" in line for line in lines) == 4


def test_the_trace_shows_a_replay_that_leaves_the_state_alone(ranks):
    _, lines = ranks(2).run(count_collectives, "outside", True)[1]
    assert [line.removeprefix("rank 1 | blocks.1 | ") for line in lines if "blocks.1" in line] == [
        "start_forward: IDLE -> FORWARD",
        "all-gather of 41 elements a rank",
        "end_forward: FORWARD -> IDLE",
        "start_backward: IDLE -> BACKWARD_PRE",
        "all-gather of 41 elements a rank",
        "replay: BACKWARD_PRE -> BACKWARD_PRE",
        "reduce: BACKWARD_PRE -> BACKWARD_POST",
        "reduce-scatter of 82 elements",
        "end_backward: BACKWARD_POST -> IDLE",
    ]


def most_units_gathered(order, frozen):
    def wrap(block):
        return ORDERS[order](block.requires_grad_(not frozen), {"compute_device": "cpu"})

    model, counts = Fsdp(Net(wrap), compute_device="cpu"), []

    def count(*unused):
        storages = [unit._shards[0]._full.untyped_storage() for unit in units_of(model)[1:]]
        counts.append(sum(storage.nbytes() > 0 for storage in storages))

    def watch(module, args, output):
        count()
        output.register_hook(count)

    for block in model.blocks:
        block.up.register_forward_hook(watch)
    model(inputs(0)).sum().backward()
    count()
    return max(counts), counts[-1]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_only_the_running_unit_is_gathered(order, frozen, ranks):
    assert ranks(2).run(most_units_gathered, order, frozen) == [(1, 0)] * 2
