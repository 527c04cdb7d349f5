"""Compares a recomputed module with the plain one."""

import copy

import pytest
import torch
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper

SETTINGS = pytest.mark.parametrize(
    "settings", [{}, {"offload_to_cpu": True}, {"policy": "selective"}], ids=str
)


def assert_same_as_plain(module, use, settings, wrap=lambda module: [module]):
    """`use(module)` returns a loss and any other results. All must be bitwise identical."""
    results = []
    for recompute in (False, True):
        twin, calls = copy.deepcopy(module), []
        if recompute:
            for part in wrap(twin):
                checkpoint_wrapper(part, **settings)
        first = next(child for child in twin.modules() if isinstance(child, nn.Linear))
        first.register_forward_pre_hook(lambda *unused, calls=calls: calls.append(1))
        torch.manual_seed(1)
        loss, *rest = use(twin)
        in_forward = len(calls)
        loss.backward()
        assert (len(calls) > in_forward) == recompute
        gradients = [param.grad for param in twin.parameters()]
        results.append((loss, rest, gradients, dict(twin.state_dict()), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.GELU(), nn.Linear(6, 4)
    )
