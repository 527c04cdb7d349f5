"""The methods that our FSDP has in common with fairscale's."""

import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from tests.support.nets import (
    Net,
    inputs,
    plain_gradients,
    sharded_net,
    straight,
    two_forwards_then_two_backwards,
)
from tests.support.ranks import rank_and_size


def use_fairscales_interface(**options):
    model = sharded_net(**options)
    adam = torch.optim.Adam(model.parameters(), 0.01)
    with model.no_sync():
        model(inputs(rank_and_size()[0], 0)).square().sum().backward()
    model(inputs(rank_and_size()[0], 1)).square().sum().backward()
    norms = [model.clip_grad_norm_(1e9, kind) for kind in (1, float("inf"))]
    norms.append(model.clip_grad_norm_(0.1))
    adam.step()
    weights, moments = model.state_dict(), model.gather_full_optim_state_dict(adam)

    box = [moments]
    torch.distributed.broadcast_object_list(box)
    other = sharded_net(**options)
    other_adam = torch.optim.Adam(other.parameters())
    other.load_state_dict(weights)
    other_adam.load_state_dict(other.get_shard_from_optim_state_dict(box[0]))
    torch.testing.assert_close(list(other.parameters()), list(model.parameters()), rtol=0, atol=0)
    torch.testing.assert_close(other_adam.state_dict()["state"], adam.state_dict()["state"])

    local = copy.deepcopy(model.local_state_dict())
    with model.summon_full_params():
        model.first.weight.data.zero_()
    assert not model.state_dict()["first.weight"].any()
    model.load_local_state_dict(local)
    torch.testing.assert_close(model.state_dict(), weights)
    return norms, weights, moments


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": False}, {"cpu_offload": True}])
def test_fairscales_interface_works(options, ranks):
    norms, weights, moments = ranks(2).run(use_fairscales_interface, **options)[0]

    net = Net()
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for name, gradient in plain_gradients(straight, two_forwards_then_two_backwards).items():
        net.get_parameter(name).grad = gradient
    limits = [(1e9, 1), (1e9, float("inf")), (0.1, 2)]
    torch.testing.assert_close(
        norms, [nn.utils.clip_grad_norm_(net.parameters(), *x) for x in limits]
    )
    adam.step()
    torch.testing.assert_close(dict(weights), dict(net.state_dict()))
    torch.testing.assert_close(
        moments["state"], {n: adam.state[p] for n, p in net.named_parameters()}
    )
