"""The norm of gradients."""

import pytest
import torch

from fsdp_mt.optim.norm import squared_norm

pytestmark = pytest.mark.essential


def test_the_norm_of_a_large_flat_tensor_equals_float64s():
    torch.manual_seed(0)
    flat = torch.randn(10**6).repeat(100)[:-7]
    exact = sum(part.double().square().sum() for part in flat.split(10**6)) ** 0.5
    assert float(squared_norm([flat]) ** 0.5) == pytest.approx(float(exact), rel=1e-6)
