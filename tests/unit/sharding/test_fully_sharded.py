"""`FullyShardedDataParallel` in a process that is alone."""

import copy
import re

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from fsdp_mt.errors import ShardingError
from fsdp_mt.sharding import FullyShardedDataParallel as Fsdp
from tests.support.compare import relative_error
from tests.support.nets import Block, Net, inputs, sharded_net, whole_gradients


def test_parameters_that_were_frozen_before_wrapping_stay_frozen():
    net = Net()
    net.first.requires_grad_(False)
    model = Fsdp(copy.deepcopy(net), compute_device="cpu")
    for each in (net, model):
        each(inputs(0)).sum().backward()
        torch.optim.AdamW(each.parameters(), 0.1).step()
    torch.testing.assert_close(dict(model.state_dict()), dict(net.state_dict()))


class TwoReentrantParts(Block):
    def forward(self, x):
        for part in (self.up, self.down):
            x = torch.utils.checkpoint.checkpoint(part, x, use_reentrant=True)
        return x


def gradients_with(wrap, loss_of):
    net = Net()
    net.blocks[1] = wrap(TwoReentrantParts())
    model = wrap(net)
    loss_of(model).backward()
    return whole_gradients(model) or {name: p.grad for name, p in net.named_parameters()}


def distillation(model):
    output = model(inputs(0))
    with torch.no_grad():
        teacher = model(inputs(1))
    return (model.first(output) - teacher).square().sum()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("loss_of", [lambda model: model(inputs(0)).sum(), distillation])
def test_reentrant_checkpoints_in_a_unit_and_the_roots_weights_in_a_criterion(loss_of):
    actual = gradients_with(lambda module: Fsdp(module, compute_device="cpu"), loss_of)
    assert relative_error(actual, gradients_with(lambda module: module, loss_of)) < 1e-6


def test_a_parameter_that_is_not_gathered_has_its_shape_and_refuses_use():
    model = sharded_net()
    assert model.first.weight.shape == (5, 5)
    with pytest.raises(ShardingError, match="outside its FSDP unit's forward pass"):
        torch.nn.functional.linear(inputs(0), model.first.weight)


def test_an_illegal_transition_names_the_unit_both_states_and_the_cause():
    model = sharded_net()
    message = (
        "blocks.1 can't start a forward pass in state SUMMON_FULL_PARAMS; it must be in IDLE. "
        "Probably it is used inside summon_full_params()"
    )
    with model.summon_full_params(), pytest.raises(ShardingError, match=re.escape(message)):
        model.blocks[1](inputs(0))


def test_a_weight_that_is_tied_across_units_is_refused():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    b.weight = a.weight
    with pytest.raises(ShardingError, match=r"1\.weight is tied to a parameter of another"):
        Fsdp(nn.Sequential(Fsdp(a), b))


def test_a_modules_own_train_method_is_called():
    class KeepsItsFirstLayerStill(Net):
        def train(self, mode=True):
            super().train(mode).first.eval()

    assert not Fsdp(KeepsItsFirstLayerStill(), compute_device="cpu").train().first.training
