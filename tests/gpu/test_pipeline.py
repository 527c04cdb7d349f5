"""The dropout masks of a pipeline on GPUs."""

import pytest
import torch

from tests.support.pipelines import DEVICES, pipeline


@pytest.mark.parametrize("device", DEVICES[1:])
def test_each_gpu_draws_its_own_dropout_masks(device):
    pipeline("--pipeline-devices 0,1", device=device)._seed(0)
    assert not torch.equal(*(torch.rand(9, device=gpu).cpu() for gpu in ("cuda:0", "cuda:1")))
