"""`checkpoint_wrapper` on plain torch modules."""

import copy
import inspect
import pickle
import threading
import weakref
from dataclasses import dataclass, field

import pytest
import torch
from fairseq.modules import MultiheadAttention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.errors import OptionError, ReplayError

SETTINGS = pytest.mark.parametrize(
    "settings", [{}, {"offload_to_cpu": True}, {"policy": "selective"}], ids=str
)


def assert_same_as_plain(module, use, settings, wrap=lambda module: [module]):
    """`use(module)` returns a loss and anything else to compare. All must be the same bits."""
    results = []
    for recompute in (False, True):
        twin, calls = copy.deepcopy(module), []
        if recompute:
            for part in wrap(twin):
                checkpoint_wrapper(part, **settings)
        first = next(child for child in twin.modules() if isinstance(child, nn.Linear))
        first.register_forward_pre_hook(lambda *unused, calls=calls: calls.append(1))
        torch.manual_seed(1)
        loss, *rest = use(twin)
        in_forward = len(calls)
        loss.backward()
        assert (len(calls) > in_forward) == recompute
        gradients = [param.grad for param in twin.parameters()]
        results.append((loss, rest, gradients, dict(twin.state_dict()), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.GELU(), nn.Linear(6, 4)
    )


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


class ScalesItsProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        queries = self.linear(x).mul_(0.5)
        scores = queries @ queries.mT
        return scores, (scores + 1).sin()


@SETTINGS
def test_products_that_are_changed_in_place_inside_and_afterwards(settings):
    def use(module):
        scores, other = module(torch.randn(2, 3, 5, 4))
        return (scores.mul_(3).sum() + other.sum(),)

    assert_same_as_plain(ScalesItsProducts(), use, settings)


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


@pytest.mark.parametrize(("policy", "products"), [("all", 2), ("selective", 0)])
def test_the_selective_policy_repeats_no_matrix_product(policy, products):
    def backward_flops(module):
        loss = module(torch.randn(8, 8)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU())
    plain = backward_flops(module)
    assert backward_flops(checkpoint_wrapper(module, policy=policy)) - plain == products * 2 * 8**3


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


def test_bad_arguments_are_refused():
    with pytest.raises(OptionError, match="recomputed already"):
        checkpoint_wrapper(checkpoint_wrapper(mlp()))
    with pytest.raises(OptionError, match="Unknown policy 'some'"):
        checkpoint_wrapper(mlp(), policy="some")


def test_an_input_that_changes_before_backward_is_refused():
    x = torch.randn(5, 4)
    loss = checkpoint_wrapper(mlp(), name="block")(x).sum()
    x.mul_(2)
    with pytest.raises(ReplayError, match="that block must be recomputed from has been changed"):
        loss.backward()


@SETTINGS
def test_second_derivatives(settings):
    def use(module):
        x = torch.randn(5, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return (slope.square().sum(),)

    assert_same_as_plain(mlp(), use, settings)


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
