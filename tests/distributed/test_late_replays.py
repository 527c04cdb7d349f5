"""Replays that find their unit in BACKWARD_POST, because it has reduced gradients already."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.torch_compat import backward_pass
from tests.support.compare import relative_error
from tests.support.nets import Block, inputs, whole_gradients
from tests.support.ranks import rank_and_size
from tests.support.traces import tracing

GATHER, SCATTER = "all-gather of 41 elements a rank", "reduce-scatter of 82 elements"
REDUCE = ["reduce: BACKWARD_PRE -> BACKWARD_POST", SCATTER]
END = "end_backward: BACKWARD_POST -> IDLE"


class Reentrant(nn.Module):
    """Under torch's reentrant checkpoint, whose replay runs a backward pass of its own."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return checkpoint(self.module, x, use_reentrant=True)


def twice(layer):
    return nn.Sequential(layer, layer)


# Each builds a model around a block. For the plain model, the three wrappers change nothing.


def outside_with_more(block, shard, recompute, reentrant):
    return twice(recompute(nn.Sequential(shard(block), nn.Tanh())))


def outside_and_reentrant(block, shard, recompute, reentrant):
    return twice(reentrant(shard(block)))


def inside_before_a_reentrant_part(block, shard, recompute, reentrant):
    first = recompute(nn.Sequential(block.up, nn.Tanh()))
    return shard(nn.Sequential(first, reentrant(block.down)))


def inside_and_reentrant(block, shard, recompute, reentrant):
    return shard(nn.Sequential(reentrant(block.up), reentrant(block.down)))


def just_outside(block, shard, recompute, reentrant):
    return twice(recompute(shard(block)))


def just_inside(block, shard, recompute, reentrant):
    return twice(shard(recompute(block)))


def build(layout, *wrappers):
    torch.manual_seed(0)
    block = Block()
    return nn.Sequential(nn.Linear(5, 5), layout(block, *wrappers)), block


def plain_gradients(layout):
    model, _ = build(layout, *[lambda module: module] * 3)
    for rank in range(2):
        (model(inputs(rank)).square().sum() / 2).backward()
    return {name: param.grad for name, param in model.named_parameters()}


def sharded_backward(layout):
    """The block's trace in backward, with its state at each replay, and all gradients."""
    units = []

    def shard(module):
        units.append(FullyShardedDataParallel(module, compute_device="cpu"))
        return units[-1]

    model, block = build(layout, shard, checkpoint_wrapper, Reentrant)
    model = shard(model)

    def note_replay(*unused):
        if backward_pass() != -1:
            lines.append(f"recomputes in {units[0].training_state.name}")

    block.up.register_forward_pre_hook(note_replay)
    loss = model(inputs(rank_and_size()[0])).square().sum()
    with tracing() as lines:
        loss.backward()
    trace = [line.split(" | ")[-1] for line in lines if "the root unit" not in line]
    gradients = whole_gradients(model)
    return trace, {name.replace(".module", ""): grad for name, grad in gradients.items()}


@pytest.fixture
def trace_of(ranks):
    """The trace, which both ranks must agree on. The gradients must be the plain model's."""

    def run(layout):
        (trace, gradients), (other_trace, _) = ranks(2).run(sharded_backward, layout)
        assert relative_error(gradients, plain_gradients(layout)) < 1e-6
        assert trace == other_trace
        return trace

    return run


@pytest.mark.parametrize("layout", [outside_with_more, outside_and_reentrant])
def test_a_checkpoint_outside_a_shared_unit_replays_it_in_backward_post(layout, trace_of):
    assert trace_of(layout) == [
        *("replay: IDLE -> IDLE", GATHER, "recomputes in IDLE"),
        *("start_backward: IDLE -> BACKWARD_PRE", *REDUCE),
        *("replay: BACKWARD_POST -> BACKWARD_POST", GATHER, "recomputes in BACKWARD_POST"),
        *("start_backward: BACKWARD_POST -> BACKWARD_PRE", *REDUCE),
        END,
    ]


@pytest.mark.parametrize("layout", [inside_before_a_reentrant_part, inside_and_reentrant])
def test_a_checkpoint_inside_a_unit_replays_in_backward_post(layout, trace_of):
    """It doesn't call the wrapper, so there is no event. The unit must have stayed gathered."""
    assert trace_of(layout) == [
        *("start_backward: IDLE -> BACKWARD_PRE", GATHER, *REDUCE),
        "recomputes in BACKWARD_POST",
        *("reduce: BACKWARD_POST -> BACKWARD_POST", SCATTER),
        END,
    ]


@pytest.mark.parametrize(
    ("layout", "event"),
    [(just_inside, []), (just_outside, ["replay: BACKWARD_PRE -> BACKWARD_PRE"])],
)
def test_a_checkpoint_of_exactly_the_unit_replays_in_backward_pre(layout, event, trace_of):
    """The gradient of the unit's output comes before any saved tensor is asked for."""
    call = [GATHER, *event, "recomputes in BACKWARD_PRE", *REDUCE]
    assert trace_of(layout) == [
        *("start_backward: IDLE -> BACKWARD_PRE", *call),
        *("start_backward: BACKWARD_POST -> BACKWARD_PRE", *call),
        END,
    ]
