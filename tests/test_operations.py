"""The engine's operations and optimizer, against torch's and fairseq's."""

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from fairseq.optim.adam import Adam

from fsdp_mt.nn.attention import attend, attention_bias
from fsdp_mt.nn.dropout import dropout
from fsdp_mt.nn.linear import linear
from fsdp_mt.nn.loss import projected_cross_entropy
from fsdp_mt.nn.packing import Packing
from fsdp_mt.optim import apex
from fsdp_mt.optim.adam import FusedAdam
from fsdp_mt.optim.norm import squared_norm
from tests.support.compare import relative_error

pytestmark = pytest.mark.essential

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BOUNDS)
class TestInEachPrecision:
    def test_linear(self, device, dtype):
        assert_matches(linear, F.linear, [(3, 5, 16), (7, 16), (7,)], device, dtype)

    @pytest.mark.parametrize("keys", [4, 40])
    def test_attention(self, keys, device, dtype):
        hidden = (torch.arange(keys) < torch.tensor([[1], [0]]))[:, None, None]
        assert_matches(
            lambda q, k, v: attend(q, k, v, attention_bias(hidden.to(device), dtype), 0),
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, ~hidden),
            [(2, 3, 5, 8), (2, 3, keys, 8), (2, 3, keys, 8)],
            device,
            dtype,
        )

    def test_the_loss_over_several_chunks(self, device, dtype):
        target = torch.arange(2100) % 50
        assert_matches(
            lambda x, w: projected_cross_entropy(x, w, target.to(device), 0.2).smoothed,
            lambda x, w: label_smoothed_nll_loss((x @ w.T).log_softmax(1), target, 0.2)[0],
            [(2100, 16), (50, 16)],
            device,
            dtype,
        )


def test_a_query_that_sees_nothing_gives_no_nan():
    bias = attention_bias(torch.ones(1, 1, 1, 4, dtype=torch.bool), torch.float16)
    x = torch.randn(1, 1, 4, 8).half()
    assert attend(x, x, x, bias, 0).isfinite().all()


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


def test_the_norm_of_a_large_flat_tensor_equals_float64s():
    torch.manual_seed(0)
    flat = torch.randn(10**6).repeat(100)[:-7]
    exact = sum(part.double().square().sum() for part in flat.split(10**6)) ** 0.5
    assert float(squared_norm([flat]) ** 0.5) == pytest.approx(float(exact), rel=1e-6)


def test_packing_leaves_out_the_padding_and_its_gradient():
    padding = torch.tensor([[True, False, False], [False, False, True], [False] * 3])
    packing, x = Packing.of(padding), torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.equal(packing.pack(x), x[~padding])
    assert torch.equal(packing.unpack(packing.pack(x)), x * ~padding[..., None])
    assert torch.autograd.gradcheck(lambda x: packing.unpack(packing.pack(x).square()), x)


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


@pytest.mark.parametrize("device", DEVICES)
def test_the_loss_over_several_blocks_of_a_large_vocabulary(device):
    target = torch.arange(1100) * 31
    assert_matches(
        lambda x, w: projected_cross_entropy(x, w, target.to(device), 0.2).smoothed,
        lambda x, w: label_smoothed_nll_loss((x @ w.T).log_softmax(1), target, 0.2)[0],
        *([(1100, 16), (40_001, 16)], device, torch.bfloat16),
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
