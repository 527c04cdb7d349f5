"""Compares an operation, in each precision and on each device, with its result in float64."""

import pytest
import torch

from tests.support.compare import relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def value_and_gradients(function, inputs, device, dtype):
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in map(torch.clone, inputs)]
    value = function(*inputs)
    gradients = torch.autograd.grad(value.square().sum() if value.ndim else value * 3, inputs)
    return value.detach(), *gradients


def assert_matches(function, exact, shapes, device, dtype):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 2).to(dtype) for shape in shapes]
    expected = value_and_gradients(exact, inputs, "cpu", torch.float64)
    for got, wanted in zip(
        value_and_gradients(function, inputs, device, dtype), expected, strict=True
    ):
        assert relative_error({0: got}, {0: wanted}) < BOUNDS[dtype]
