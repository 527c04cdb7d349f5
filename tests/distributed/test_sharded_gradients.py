"""Any use of a sharded module gives the gradients of the plain one."""

import pytest
import torch
import torch.utils.checkpoint

from tests.support.compare import relative_error
from tests.support.mixes import units_of
from tests.support.nets import (
    ORDERS,
    inputs,
    one_backward,
    plain_gradients,
    repeated,
    sharded_net,
    straight,
    two_forwards_then_two_backwards,
    whole_gradients,
)
from tests.support.ranks import rank_and_size


def through_an_argument(net, x):
    notes = []
    net.blocks[0](x, notes)
    return notes[0]


def in_place(net, x):
    return net.blocks[1](net.blocks[0](x).mul_(2))


def root_unused(net, x):
    return straight(net, x.detach())


def one_checkpoint_over_all(net, x):
    return torch.utils.checkpoint.checkpoint(straight, net, x, use_reentrant=False)


def reentrant_checkpoints(net, x):
    for block in net.blocks:
        x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
    return x


def the_same_graph_twice(loss_of):
    loss = loss_of(0)
    loss.backward(retain_graph=True)
    loss.backward()


def an_evaluation_in_between(loss_of):
    loss = loss_of(0)
    with torch.no_grad():
        loss_of(1)
    loss.backward()


def sharded_gradients(order, route, schedule, **options):
    model = sharded_net(order, **options)
    schedule(lambda seed: model(inputs(rank_and_size()[0], seed), route).square().sum())
    assert {unit.training_state.name for unit in units_of(model)} == {"IDLE"}
    return whole_gradients(model)


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("route", "schedule"),
    [
        (straight, one_backward),
        (repeated, one_backward),
        (through_an_argument, one_backward),
        (in_place, one_backward),
        (root_unused, one_backward),
        (one_checkpoint_over_all, one_backward),
        (reentrant_checkpoints, one_backward),
        (straight, two_forwards_then_two_backwards),
        (repeated, the_same_graph_twice),
        (straight, an_evaluation_in_between),
    ],
)
def test_gradients_equal_the_plain_modules(route, schedule, order, reshard, ranks):
    actual = ranks(2).run(sharded_gradients, order, route, schedule, reshard_after_forward=reshard)
    assert relative_error(actual[0], plain_gradients(route, schedule)) < 1e-6


def offloaded_storage():
    model = sharded_net(move_params_to_cpu=True)
    shard, seen = model._shards[0], []
    accumulate = shard.gradient.add_shard

    def watch(grad, *options):
        addition = accumulate(grad, *options)
        tensors = (shard.master, shard.master.grad, grad, shard._full)
        seen.append(len({tensor.untyped_storage().data_ptr() for tensor in tensors}))
        grad.fill_(float("nan"))  # on a GPU, the allocator would now hand this memory on
        return addition

    shard.gradient.add_shard = watch
    for seed in range(2):
        model(inputs(rank_and_size()[0], seed)).square().sum().backward()
    return seen, whole_gradients(model)


def test_offloaded_gradients_accumulate_in_storage_of_their_own(ranks):
    """If host and device shared storage on CPU ranks, they would hide a GPU's lost accumulation."""
    distinct, gradients = ranks(2).run(offloaded_storage)[0]
    assert distinct == [4, 4]
    assert (
        relative_error(gradients, plain_gradients(straight, two_forwards_then_two_backwards)) < 1e-6
    )
