"""Dropout's statistics, and its mask in backward."""

import pytest
import torch

from fsdp_mt.nn.dropout import dropout
from tests.support.precisions import DEVICES

pytestmark = pytest.mark.essential


@pytest.mark.parametrize("p", [0.1, 0.3, 0.9])
def test_dropout_drops_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(1001, 999, requires_grad=True)
    y = dropout(x, p)
    y.sum().backward()

    dropped = y.flatten() == 0
    assert dropped.float().mean().item() == pytest.approx(p, abs=2e-3)
    for lane in range(4):  # each quarter of a 64-bit draw
        assert dropped[lane::4].float().mean().item() == pytest.approx(p, abs=4e-3)
    assert (dropped[1:] & dropped[:-1]).float().mean().item() == pytest.approx(p * p, abs=2e-3)
    assert y.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(300, 7), (3001, 1024)])
@pytest.mark.parametrize("redraws", [False, True])
def test_dropout_onto_a_residual_has_the_same_mask_in_backward(redraws, shape, device):
    x, residual = (torch.ones(shape, device=device, requires_grad=True) for _ in range(2))
    y = dropout(x, 0.5, onto=residual, redraws=redraws)
    assert not torch.equal(dropout(x, 0.5, onto=residual, redraws=redraws), y)
    unaligned = torch.ones(y.numel() + 1, device=device)[1:].view(shape)
    y.backward(unaligned)
    assert y.unique().tolist() == [1, 3]
    assert torch.equal(x.grad, y - 1)
    assert torch.equal(residual.grad, residual)
