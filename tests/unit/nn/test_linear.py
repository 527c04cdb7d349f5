"""The linear layer, against torch's."""

import pytest
import torch.nn.functional as F

from fsdp_mt.nn.linear import linear
from tests.support.precisions import BOUNDS, DEVICES, assert_matches

pytestmark = pytest.mark.essential


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_linear(device, dtype):
    assert_matches(linear, F.linear, [(3, 5, 16), (7, 16), (7,)], device, dtype)
