"""Measuring a device's matmul rate."""

import torch

from fsdp_mt.mfu import matmul_rate


def test_measuring_the_matmul_rate_leaves_the_generator_alone():
    before = torch.get_rng_state()
    assert matmul_rate(torch.device("cpu"), torch.float32) > 0
    assert torch.equal(torch.get_rng_state(), before)
