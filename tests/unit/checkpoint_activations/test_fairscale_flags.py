"""fairscale's functions that switch recomputation off, or tell a module which pass it is in."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fairscale.nn.checkpoint import checkpoint_activations as fairscale
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from tests.support.recomputed import SETTINGS, assert_same_as_plain, mlp

BOTH = pytest.mark.parametrize("wrap", [fairscale.checkpoint_wrapper, checkpoint_wrapper])


def flags():
    return fairscale.is_checkpointing(), fairscale.is_recomputing()


def watched(wrap):
    block, passes = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    block[0].register_forward_pre_hook(lambda *unused: passes.append(flags()))
    return wrap(block), passes


@BOTH
def test_only_a_forward_pass_outside_the_block_is_replayed_and_each_pass_is_told(wrap):
    block, passes = watched(wrap)
    with fairscale.disable_checkpointing():
        loss = block(torch.ones(4, requires_grad=True)).sum()
    loss.backward()
    assert passes == [(False, False)]

    block(torch.ones(4, requires_grad=True)).sum().backward()
    assert passes[1:] == [(True, False), (False, True)]
    assert flags() == (False, False)


def test_a_backward_pass_inside_the_block_replays_nested_modules_as_they_ran():
    inner, passes = watched(checkpoint_wrapper)
    loss = checkpoint_wrapper(nn.Sequential(inner, nn.Tanh()))(torch.ones(4)).sum()
    with fairscale.disable_checkpointing():
        loss.backward()
    assert len(passes) == 3


@SETTINGS
def test_fairscales_sync_batch_norm_keeps_its_gradients(settings, monkeypatch):
    from fairscale.experimental.nn import SyncBatchNorm

    model = mlp()
    model[1] = SyncBatchNorm(6)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "all_reduce", mock.Mock())  # as on one rank
    assert_same_as_plain(model, lambda twin: [twin(torch.randn(5, 4)).square().sum()], settings)
