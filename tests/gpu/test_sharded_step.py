"""Dropout and the order of streams in a sharded step on CUDA."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.mixes import Mix

pytestmark = pytest.mark.gpu


@pytest.mark.essential
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_dropout_every_policy_gives_the_same_bits(precision, ranks):
    plain = Mix(device="cuda", our_adam=False, precision=precision, dropout=0.3, policy=None)
    expected = ranks(2, "nccl").run(mixes.sharded, plain)[0][0]
    for policy in ("all", "every:2", "selective"):
        mix = replace(plain, policy=policy, offload_activations=policy == "all")
        actual = ranks(2, "nccl").run(mixes.sharded, mix)[0][0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_a_late_stream(mix, late):
    """A small model's kernels end before the host goes on, which would hide a missing wait."""
    from fsdp_mt.devices import SideStream

    def dawdle(*unused):
        torch.cuda._sleep(20_000_000)  # cycles

    @contextlib.contextmanager
    def active(stream, enter=SideStream.active):
        with enter(stream):
            dawdle()
            yield

    def norm(module, x, forward=torch.nn.LayerNorm.forward):
        dawdle()
        if x.requires_grad:
            x.register_hook(dawdle)
        return forward(module, x)

    patches = {"transfers": (SideStream, "active", active)}
    with mock.patch.object(*patches.get(late, (torch.nn.LayerNorm, "forward", norm))):
        return mixes.sharded(mix)[0]


@pytest.mark.essential
@pytest.mark.parametrize("late", ["transfers", "computation"])
@pytest.mark.parametrize(
    ("offload", "keep"), [(False, "none"), (True, "none"), (True, "shards"), (True, "whole")]
)
def test_no_stream_overtakes_one_that_it_depends_on(offload, keep, late, ranks, stock):
    savers = dict.fromkeys(("offload_weights", "offload_activations", "our_adam"), offload)
    size = 1 if offload else 2  # one rank without offload has a single stream
    mix = Mix(device="cuda", ranks=size, accumulation=2, keep=keep, **savers)
    actual = ranks(size, "nccl").run(with_a_late_stream, mix, late)[0]
    assert max(map(relative_error, actual, stock(mixes.reference, mix)[0])) < 1e-5
