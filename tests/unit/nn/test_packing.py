"""Packing takes the padding out of a batch."""

import pytest
import torch

from fsdp_mt.nn.packing import Packing

pytestmark = pytest.mark.essential


def test_packing_leaves_out_the_padding_and_its_gradient():
    padding = torch.tensor([[True, False, False], [False, False, True], [False] * 3])
    packing, x = Packing.of(padding), torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.equal(packing.pack(x), x[~padding])
    assert torch.equal(packing.unpack(packing.pack(x)), x * ~padding[..., None])
    assert torch.autograd.gradcheck(lambda x: packing.unpack(packing.pack(x).square()), x)
