"""The fused projection and loss, against fairseq's loss."""

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

from fsdp_mt.nn.loss import projected_cross_entropy
from tests.support.precisions import BOUNDS, DEVICES, assert_matches

pytestmark = pytest.mark.essential


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_loss_over_several_chunks(device, dtype):
    target = torch.arange(2100) % 50
    assert_matches(
        lambda x, w: projected_cross_entropy(x, w, target.to(device), 0.2).smoothed,
        lambda x, w: label_smoothed_nll_loss((x @ w.T).log_softmax(1), target, 0.2)[0],
        [(2100, 16), (50, 16)],
        device,
        dtype,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_the_loss_over_several_blocks_of_a_large_vocabulary(device):
    target = torch.arange(1100) * 31
    assert_matches(
        lambda x, w: projected_cross_entropy(x, w, target.to(device), 0.2).smoothed,
        lambda x, w: label_smoothed_nll_loss((x @ w.T).log_softmax(1), target, 0.2)[0],
        *([(1100, 16), (40_001, 16)], device, torch.bfloat16),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_bias_gets_no_gradient_from_ignored_tokens(device, dtype):
    target = torch.arange(2100) % 51
    assert_matches(
        lambda x, w, b: projected_cross_entropy(x, w, target.to(device), 0.2, 1, bias=b).smoothed,
        lambda x, w, b: label_smoothed_nll_loss((x @ w.T + b).log_softmax(1), target, 0.2, 1)[0],
        *([(2100, 16), (51, 16), (51,)], device, dtype),
    )
