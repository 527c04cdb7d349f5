"""Attention, against torch's."""

import pytest
import torch
import torch.nn.functional as F

from fsdp_mt.nn.attention import attend, attention_bias
from tests.support.precisions import BOUNDS, DEVICES, assert_matches

pytestmark = pytest.mark.essential


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("keys", [4, 40])
def test_attention(keys, device, dtype):
    hidden = (torch.arange(keys) < torch.tensor([[1], [0]]))[:, None, None]
    assert_matches(
        lambda q, k, v: attend(q, k, v, attention_bias(hidden.to(device), dtype), 0),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, ~hidden),
        [(2, 3, 5, 8), (2, 3, keys, 8), (2, 3, keys, 8)],
        device,
        dtype,
    )


def test_a_query_that_sees_nothing_gives_no_nan():
    bias = attention_bias(torch.ones(1, 1, 1, 4, dtype=torch.bool), torch.float16)
    x = torch.randn(1, 1, 4, 8).half()
    assert attend(x, x, x, bias, 0).isfinite().all()
