"""The policy that keeps the results of matmuls."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from tests.support.recomputed import SETTINGS, assert_same_as_plain


class ScalesItsMatmuls(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        queries = self.linear(x).mul_(0.5)
        scores = queries @ queries.mT
        return scores, (scores + 1).sin()


@SETTINGS
def test_results_of_matmuls_that_are_changed_in_place_inside_and_afterwards(settings):
    def use(module):
        scores, other = module(torch.randn(2, 3, 5, 4))
        return (scores.mul_(3).sum() + other.sum(),)

    assert_same_as_plain(ScalesItsMatmuls(), use, settings)


@pytest.mark.parametrize(("policy", "matmuls"), [("all", 2), ("selective", 0)])
def test_the_selective_policy_repeats_no_matmul(policy, matmuls):
    def backward_flops(module):
        loss = module(torch.randn(8, 8)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU())
    plain = backward_flops(module)
    assert backward_flops(checkpoint_wrapper(module, policy=policy)) - plain == matmuls * 2 * 8**3
