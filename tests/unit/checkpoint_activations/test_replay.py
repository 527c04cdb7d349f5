"""A replay sees what the forward pass saw, or is refused."""

import threading
from dataclasses import dataclass, field

import pytest
import torch
from fairseq.modules import MultiheadAttention
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.errors import ReplayError
from tests.support.recomputed import SETTINGS, assert_same_as_plain, mlp


@SETTINGS
@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_batch_norm_and_autocast_on_an_input_without_gradient(settings, autocast):
    def use(module):
        with torch.autocast("cpu", enabled=autocast):
            return (module(module(torch.randn(5, 4))).float().square().sum(),)

    assert_same_as_plain(mlp(), use, settings)


@SETTINGS
def test_nested_wrappers(settings):
    module = nn.Sequential(mlp(), mlp())
    assert_same_as_plain(
        module, lambda m: (m(torch.randn(5, 4)).square().sum(),), settings, lambda m: [*m, m]
    )


@SETTINGS
def test_switching_to_eval_before_backward(settings):
    def use(module):
        loss = module(torch.randn(5, 4)).square().sum()
        module.eval()
        return (loss,)

    assert_same_as_plain(mlp(), use, settings)


@dataclass
class Memory:
    states: list = field(default_factory=list)
    calls: int = 0
    lock: object = field(default_factory=threading.Lock)  # can't be copied


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x, *, memory, activation, extras):
        memory.calls += 1
        self.scale = self.scale * 2
        memory.states.append(activation(self.linear(x) * self.scale + extras["shift"]))
        return {"y": torch.cat(memory.states).sin().sum(0) * memory.calls, "note": "text"}


@SETTINGS
def test_keywords_objects_and_buffers_that_the_forward_changes(settings):
    def use(module):
        memory, x, shift = Memory(), torch.randn(1, 4), torch.randn(4, requires_grad=True)
        for _ in range(3):
            output = module(x, memory=memory, activation=torch.tanh, extras={"shift": shift})
            x = output["y"][None]
        assert output["note"] == "text"
        return (
            x.square().sum(),
            memory.states,
            torch.autograd.grad(x.sum(), shift, retain_graph=True),
        )

    assert_same_as_plain(Remembers(), use, settings)


@SETTINGS
def test_fairseqs_incremental_state(settings):
    def use(attention):
        state, x = {}, torch.randn(1, 2, 8)
        for _ in range(3):
            x, _ = attention(x, x, x, incremental_state=state)
        return x.square().sum(), *state.values()

    attention = MultiheadAttention(8, 2, dropout=0.2, self_attention=True)
    assert_same_as_plain(attention, use, settings)


@SETTINGS
def test_second_derivatives(settings):
    def use(module):
        x = torch.randn(5, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return (slope.square().sum(),)

    assert_same_as_plain(mlp(), use, settings)


class Grows(nn.Linear):
    rows = 0

    def forward(self, x):
        self.rows += 1
        return super().forward(x[: self.rows]).sin()


def test_a_replay_that_differs_names_the_module_and_the_tensor():
    loss = checkpoint_wrapper(Grows(4, 4), name="layers.3")(torch.randn(5, 4)).sum()
    with pytest.raises(ReplayError, match=r"(?s)replay of layers\.3 differs.*\[1, 4\].*\[2, 4\]"):
        loss.backward()


def test_changing_an_input_in_place_is_refused():
    with pytest.raises(ReplayError, match=r"ReLU changed its input of shape \(3,\) in place"):
        checkpoint_wrapper(nn.ReLU(inplace=True))(torch.randn(3))


def test_an_input_that_changes_before_backward_is_refused():
    x = torch.randn(5, 4)
    loss = checkpoint_wrapper(mlp(), name="block")(x).sum()
    x.mul_(2)
    with pytest.raises(ReplayError, match="that block must be recomputed from has been changed"):
        loss.backward()
