"""Hybrid sharding, beyond the gradients of the mixes: traffic, replicas and refusals."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_mt.distributed import collectives
from fsdp_mt.sharding import FullyShardedDataParallel as Fsdp
from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.mixes import Mix
from tests.support.nets import Net, inputs, repeated, sharded_net, straight, whole_gradients
from tests.support.runs import refusal


def two_passes(net, rank, deferred):
    """Only the first reaches the last block, and the second reaches the first block twice."""
    with deferred():
        net(inputs(rank, 0), straight).square().sum().backward()
    net(inputs(rank, 1), repeated).square().sum().backward()


def clipped_gradients(defers, **options):
    model = sharded_net(shard_group_size=2, **options)
    two_passes(model, dist.get_rank(), model.no_sync if defers else torch.enable_grad)
    norm = model.clip_grad_norm_(0.1)
    return whole_gradients(model), norm, [param.grad for param in model.parameters()]


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("defers", [False, True])
def test_any_module_gets_the_plain_gradients_with_or_without_no_sync(defers, offload, ranks):
    net = Net()
    for rank in range(4):
        two_passes(net, rank, torch.enable_grad)
    norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1) / 4
    expected = {name: param.grad for name, param in net.named_parameters()}

    results = ranks(4).run(clipped_gradients, defers, cpu_offload=offload)
    assert relative_error(results[0][0], expected) < 1e-6
    assert [bool(whole) for whole, _, _ in results] == [True, False, False, False]
    torch.testing.assert_close(results[0][1], norm)
    own = [result[1:] for result in results]
    torch.testing.assert_close(own[2:], own[:2], rtol=0, atol=0)


def build_from_own_seed():
    torch.manual_seed(dist.get_rank())
    parent = dist.new_group(timeout=datetime.timedelta(seconds=77))
    options = {"process_group": parent, "shard_group_size": 2, "compute_device": "cpu"}
    model = Fsdp(nn.Sequential(nn.Linear(3, 3), Fsdp(nn.Linear(3, 3), **options)), **options)
    assert model._groups == model[1]._groups
    members = [dist.get_process_group_ranks(group) for group in model._groups]
    timeouts = {g._get_backend(torch.device("cpu")).options._timeout.seconds for g in model._groups}
    return members, timeouts, dict(model.state_dict())


def test_the_groups_have_their_parents_timeout_and_start_from_the_same_weights(ranks):
    members, timeouts, weights = zip(*ranks(4).run(build_from_own_seed), strict=True)
    assert members == ([[0, 1], [0, 2]], [[0, 1], [1, 3]], [[2, 3], [0, 2]], [[2, 3], [1, 3]])
    assert timeouts == ({77},) * 4
    torch.testing.assert_close(weights[1:], weights[:1] * 3, rtol=0, atol=0)


def wrap_with(inner, outer):
    layer = Fsdp(nn.Linear(2, 2), shard_group_size=inner, compute_device="cpu")
    Fsdp(nn.Sequential(layer), shard_group_size=outer, compute_device="cpu")(torch.ones(2))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((3, 3), "must divide"),
        ((0, 0), "must divide"),
        ((8, 8), "must divide"),
        ((2, 4), "differs"),
    ],
)
def test_the_wrapper_refuses_bad_sizes(sizes, message, ranks):
    assert all(message in each for each in ranks(4).run(refusal, wrap_with, *sizes))


def traffic(mix):
    """The elements that an update sends between the groups, and those that this rank holds."""
    trainer = mixes.build_trainer(mix)
    with mock.patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as all_reduce:
        trainer.train_step(mixes.local_batches(mix, 0))
    calls = [call.args for call in all_reduce.call_args_list]
    sent = [tensor.numel() for tensor, group in calls if group is trainer.model._groups.replicas]
    return sorted(sent), sorted(param.numel() for param in trainer.model.parameters())


def test_each_shard_crosses_between_the_groups_once_in_an_update(ranks):
    mix = Mix(ranks=4, shard_group_size=2, accumulation=3, offload_weights=True)
    for sent, held in ranks(4).run(traffic, mix):
        assert sent == held


def step_twice(mix, oddity):
    """Whether each of two updates was made, and what this rank then holds."""
    trainer = mixes.build_trainer(mix)
    backward, calls = trainer.optimizer.backward, []

    def odd_backward(loss):
        calls.append(loss)
        if oddity == "overflow":
            backward(loss * 1e30 if len(calls) == 1 and dist.get_rank() == 3 else loss)
        elif len(calls) % 2:
            backward(loss)

    trainer.optimizer.backward = odd_backward
    made = [trainer.train_step(mixes.local_batches(mix, n)) is not None for n in range(2)]
    return made, mixes.fingerprint(trainer)


@pytest.mark.parametrize("oddity", ["overflow", "no last backward"])
def test_the_replicas_stay_alike_after_an_odd_update(oddity, ranks):
    mix = Mix(ranks=4, shard_group_size=2, accumulation=2, precision="fp16")
    made, held = zip(*ranks(4).run(step_twice, mix, oddity), strict=True)
    assert made == ([oddity != "overflow", True],) * 4
    assert held[:2] == held[2:]
