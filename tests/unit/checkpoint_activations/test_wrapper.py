"""`checkpoint_wrapper`: its arguments, copies of its module, and the compiler around it."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.errors import OptionError
from tests.support.recomputed import mlp


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_recomputes_with_its_own_weights(clone):
    original = mlp()
    keys, signature = list(original.state_dict()), inspect.signature(original.forward)
    twin, calls = clone(checkpoint_wrapper(original)), []
    twin[0].register_forward_hook(lambda *unused: calls.append(1))
    twin(torch.randn(5, 4)).sum().backward()

    assert len(calls) == 2
    assert twin[0].weight.grad is not None
    assert original[0].weight.grad is None
    assert list(twin.state_dict()) == keys
    assert inspect.signature(twin.forward) == signature


def test_bad_arguments_are_refused():
    with pytest.raises(OptionError, match="recomputed already"):
        checkpoint_wrapper(checkpoint_wrapper(mlp()))
    with pytest.raises(OptionError, match="Unknown policy 'some'"):
        checkpoint_wrapper(mlp(), policy="some")


def test_a_compiled_model_around_it_replays_what_it_ran():
    def gradients(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        prepare(model)(torch.randn(5, 4)).sum().backward()
        return [param.grad for param in model.parameters()]

    def wrap_and_compile(model):
        for part in model:
            checkpoint_wrapper(part)
        return torch.compile(lambda x: model(x), backend="aot_eager")

    torch.testing.assert_close(gradients(wrap_and_compile), gradients(lambda model: model))
