"""The inputs of recomputed modules, in host memory."""

import weakref

import pytest
import torch

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from tests.support.recomputed import mlp


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offload", [False, True])
def test_activations_are_dropped_and_offloaded_inputs_too(offload, device):
    module, storages = checkpoint_wrapper(mlp().to(device), offload), []
    module[0].register_forward_hook(
        lambda _, args, out: storages.extend(weakref.ref(t.untyped_storage()) for t in (*args, out))
    )
    output = module(torch.randn(5, 4, device=device, requires_grad=True) * 2)
    assert [storage() is not None for storage in storages] == [not offload, False]
    output.sum().backward()
    assert module[0].weight.grad.isfinite().all()
