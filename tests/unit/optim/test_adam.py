"""Fused Adam, against fairseq's Adam."""

import pytest
import torch
from fairseq.optim.adam import Adam

from fsdp_mt.optim import apex
from fsdp_mt.optim.adam import FusedAdam

pytestmark = pytest.mark.essential


def test_fused_adam_computes_fairseqs_update():
    torch.manual_seed(0)
    # An epsilon as large as the gradients shows where it is added.
    options = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-3, "weight_decay": 0.1}
    theirs = [torch.randn(size, requires_grad=True) for size in (1000, 33, 0)]
    ours = [param.detach().clone().requires_grad_() for param in theirs]
    stock, fused = Adam(theirs, **options), FusedAdam(ours, **options)

    for step in range(20):
        for index, (their, our) in enumerate(zip(theirs, ours, strict=True)):
            skipped = index == 1 and step % 3 == 0
            their.grad = None if skipped else torch.randn_like(their) * 1e-3
            our.grad = None if skipped else their.grad * 8
        stock.step()
        fused.step(scale=8)

    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)
    torch.testing.assert_close(
        fused.state_dict()["state"], stock.state_dict()["state"], rtol=1e-5, atol=1e-9
    )


class ApexKernels:
    """What csrc/multi_tensor_adam.cu computes, from arguments in its order and of its types."""

    @staticmethod
    def multi_tensor_adam_capturable(
        chunk, skip, tensors, lr, beta1, beta2, eps, step, mode, corrects, decay, inverse_scale
    ):
        assert [t.dtype for t in (skip, step)] == [torch.int32] * 2
        assert [t.dtype for t in (lr, inverse_scale)] == [torch.float32] * 2
        assert (chunk, int(skip), mode, corrects) == (65536, 0, 1, 1)
        for grad, weight, first, second in zip(*tensors, strict=True):
            assert weight.numel()
            first.lerp_(grad.mul_(inverse_scale), 1 - beta1)
            second.lerp_(grad.square(), 1 - beta2)
            spread = (second / (1 - beta2 ** int(step))).sqrt() + eps
            weight -= lr * (first / (1 - beta1 ** int(step)) / spread + decay * weight)


def test_apex_is_asked_for_fairseqs_update(monkeypatch):
    monkeypatch.setattr(apex, "_kernels", ApexKernels)
    monkeypatch.setattr(apex, "serves", lambda tensors: True)
    monkeypatch.setattr("fsdp_mt.optim.adam.fused_adamw_", None)
    test_fused_adam_computes_fairseqs_update()
