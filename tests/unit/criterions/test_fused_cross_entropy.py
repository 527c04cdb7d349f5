"""The fused criterion: what it holds, and what it needs of a model."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_mt.errors import OptionError
from tests.support.models import build, ours
from tests.support.runs import PLUGIN
from tests.support.toys import batch


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_criterion_never_holds_all_logits():
    vocabulary, shape = 3000, (100, 20)
    model, criterion = ours(vocabulary=vocabulary)
    tokens = torch.randint(4, vocabulary, shape)
    inputs = {"src_tokens": tokens, "src_lengths": None, "prev_output_tokens": tokens}
    with LargestTensor() as largest:
        loss, _, _ = criterion(model, {"net_input": inputs, "target": tokens, "ntokens": 1})
        loss.backward()
    assert largest.elements < math.prod(shape) * vocabulary / 7


def test_the_criterion_refuses_a_model_without_an_output_projection():
    model, criterion = build(
        f"{PLUGIN} --arch transformer --adaptive-softmax-cutoff 10,20 "
        "--criterion fused_label_smoothed_cross_entropy"
    )
    with pytest.raises(OptionError, match="plain output projection"):
        criterion(model, batch(0))
