"""`fsdp_mt.sharding.FullyShardedDataParallel` on any torch module, and its training states."""

import contextlib
import copy
import gc
import logging
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.errors import ShardingError
from fsdp_mt.sharding import FullyShardedDataParallel as Fsdp
from fsdp_mt.sharding.runtime import trace
from fsdp_mt.sharding.shard_layout import Layout
from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.mixes import Mix, units_of
from tests.support.ranks import rank_and_size


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x, notes=None):
        hidden = self.up(x).tanh()
        if notes is not None:
            notes.append(hidden)
        return self.down(hidden)


class Net(nn.Module):
    def __init__(self, wrap=lambda block: block):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(wrap(Block()) for _ in range(3))

    def forward(self, x, route=None):
        return (route or straight)(self, self.first(x))


def straight(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def repeated(net, x):
    return net.blocks[0](net.blocks[1](net.blocks[0](x)))


def through_an_argument(net, x):
    notes = []
    net.blocks[0](x, notes)
    return notes[0]


def in_place(net, x):
    return net.blocks[1](net.blocks[0](x).mul_(2))


def root_unused(net, x):
    return straight(net, x.detach())


def one_checkpoint_over_all(net, x):
    return torch.utils.checkpoint.checkpoint(straight, net, x, use_reentrant=False)


def reentrant_checkpoints(net, x):
    for block in net.blocks:
        x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
    return x


def inputs(rank, seed=0):
    return torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(rank + 10 * seed))


def one_backward(loss_of):
    loss_of(0).backward()


def two_forwards_then_two_backwards(loss_of):
    first, second = loss_of(0), loss_of(1)
    first.backward()
    second.backward()


def the_same_graph_twice(loss_of):
    loss = loss_of(0)
    loss.backward(retain_graph=True)
    loss.backward()


def an_evaluation_in_between(loss_of):
    loss = loss_of(0)
    with torch.no_grad():
        loss_of(1)
    loss.backward()


ORDERS = {
    "no recomputation": lambda block, options: Fsdp(block, **options),
    "inside": lambda block, options: Fsdp(checkpoint_wrapper(block), **options),
    "outside": lambda block, options: checkpoint_wrapper(Fsdp(block, **options)),
    "both": lambda block, options: checkpoint_wrapper(Fsdp(checkpoint_wrapper(block), **options)),
}


def sharded_net(order="inside", **options):
    options["compute_device"] = torch.device("cpu")
    return Fsdp(Net(lambda block: ORDERS[order](block, options)), **options)


def whole_gradients(model):
    layout, slices = Layout(model), {}
    for shard in layout.shards:
        if shard.master.grad is not None:
            parts = zip(
                layout.entries_of(shard.master),
                shard.split_shard(shard.master.grad),
                shard.gradient.used,
                strict=True,
            )
            slices |= {entry.name: part for entry, part, used in parts if used}
    return layout.gather(slices)


def sharded_gradients(order, route, schedule, **options):
    model = sharded_net(order, **options)
    schedule(lambda seed: model(inputs(rank_and_size()[0], seed), route).square().sum())
    assert {unit.training_state.name for unit in units_of(model)} == {"IDLE"}
    return whole_gradients(model)


def plain_gradients(route, schedule):
    net = Net()
    for rank in range(2):
        schedule(lambda seed, rank=rank: net(inputs(rank, seed), route).square().sum() / 2)
    return {name: param.grad for name, param in net.named_parameters() if param.grad is not None}


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("route", "schedule"),
    [
        (straight, one_backward),
        (repeated, one_backward),
        (through_an_argument, one_backward),
        (in_place, one_backward),
        (root_unused, one_backward),
        (one_checkpoint_over_all, one_backward),
        (reentrant_checkpoints, one_backward),
        (straight, two_forwards_then_two_backwards),
        (repeated, the_same_graph_twice),
        (straight, an_evaluation_in_between),
    ],
)
def test_gradients_equal_the_plain_modules(route, schedule, order, reshard, ranks):
    actual = ranks(2).run(sharded_gradients, order, route, schedule, reshard_after_forward=reshard)
    assert relative_error(actual[0], plain_gradients(route, schedule)) < 1e-6


@contextlib.contextmanager
def tracing():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.multiple(trace, handlers=[handler], propagate=False):
        trace.setLevel(logging.DEBUG)
        yield lines
    trace.setLevel(logging.NOTSET)


def count_collectives(order, reshard):
    from fsdp_mt.distributed import collectives

    model = sharded_net(order, reshard_after_forward=reshard)
    with (
        mock.patch.object(collectives, "_all_gather", wraps=collectives._all_gather) as gather,
        tracing() as lines,
    ):
        model(inputs(0)).sum().backward()
    return gather.call_count, lines


@pytest.mark.parametrize(("reshard", "gathers"), [(True, 1 + 2 * 3), (False, 1 + 3)])
@pytest.mark.parametrize("order", ORDERS)
def test_recomputation_costs_no_all_gather(order, reshard, gathers, ranks):
    count, lines = ranks(2).run(count_collectives, order, reshard)[0]
    assert count == gathers == sum("all-gather" in line for line in lines)
    assert sum("reduce-scatter" in line for line in lines) == 4


def test_the_trace_shows_a_replay_that_leaves_the_state_alone(ranks):
    _, lines = ranks(2).run(count_collectives, "outside", True)[1]
    assert [line.removeprefix("rank 1 | blocks.1 | ") for line in lines if "blocks.1" in line] == [
        "start_forward: IDLE -> FORWARD",
        "all-gather of 41 elements a rank",
        "end_forward: FORWARD -> IDLE",
        "start_backward: IDLE -> BACKWARD_PRE",
        "all-gather of 41 elements a rank",
        "replay: BACKWARD_PRE -> BACKWARD_PRE",
        "reduce: BACKWARD_PRE -> BACKWARD_POST",
        "reduce-scatter of 82 elements",
        "end_backward: BACKWARD_POST -> IDLE",
    ]


def most_units_gathered(order, frozen):
    def wrap(block):
        return ORDERS[order](block.requires_grad_(not frozen), {"compute_device": "cpu"})

    model, counts = Fsdp(Net(wrap), compute_device="cpu"), []

    def count(*unused):
        storages = [unit._shards[0]._full.untyped_storage() for unit in units_of(model)[1:]]
        counts.append(sum(storage.nbytes() > 0 for storage in storages))

    def watch(module, args, output):
        count()
        output.register_hook(count)

    for block in model.blocks:
        block.up.register_forward_hook(watch)
    model(inputs(0)).sum().backward()
    count()
    return max(counts), counts[-1]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_only_the_running_unit_is_gathered(order, frozen, ranks):
    assert ranks(2).run(most_units_gathered, order, frozen) == [(1, 0)] * 2


def offloaded_storage():
    model = sharded_net(move_params_to_cpu=True)
    shard, seen = model._shards[0], []
    accumulate = shard.gradient.add_shard

    def watch(grad, *options):
        addition = accumulate(grad, *options)
        tensors = (shard.master, shard.master.grad, grad, shard._full)
        seen.append(len({tensor.untyped_storage().data_ptr() for tensor in tensors}))
        grad.fill_(float("nan"))  # on a GPU, the allocator would now hand this memory on
        return addition

    shard.gradient.add_shard = watch
    for seed in range(2):
        model(inputs(rank_and_size()[0], seed)).square().sum().backward()
    return seen, whole_gradients(model)


def test_offloaded_gradients_accumulate_in_storage_of_their_own(ranks):
    """If host and device shared storage on CPU ranks, they would hide a GPU's lost accumulation."""
    distinct, gradients = ranks(2).run(offloaded_storage)[0]
    assert distinct == [4, 4]
    assert (
        relative_error(gradients, plain_gradients(straight, two_forwards_then_two_backwards)) < 1e-6
    )


def use_fairscales_interface(**options):
    model = sharded_net(**options)
    adam = torch.optim.Adam(model.parameters(), 0.01)
    with model.no_sync():
        model(inputs(rank_and_size()[0], 0)).square().sum().backward()
    model(inputs(rank_and_size()[0], 1)).square().sum().backward()
    norms = [model.clip_grad_norm_(1e9, kind) for kind in (1, float("inf"))]
    norms.append(model.clip_grad_norm_(0.1))
    adam.step()
    weights, moments = model.state_dict(), model.gather_full_optim_state_dict(adam)

    box = [moments]
    torch.distributed.broadcast_object_list(box)
    other = sharded_net(**options)
    other_adam = torch.optim.Adam(other.parameters())
    other.load_state_dict(weights)
    other_adam.load_state_dict(other.get_shard_from_optim_state_dict(box[0]))
    torch.testing.assert_close(list(other.parameters()), list(model.parameters()), rtol=0, atol=0)
    torch.testing.assert_close(other_adam.state_dict()["state"], adam.state_dict()["state"])

    local = copy.deepcopy(model.local_state_dict())
    with model.summon_full_params():
        model.first.weight.data.zero_()
    assert not model.state_dict()["first.weight"].any()
    model.load_local_state_dict(local)
    torch.testing.assert_close(model.state_dict(), weights)
    return norms, weights, moments


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": False}, {"cpu_offload": True}])
def test_fairscales_interface_works(options, ranks):
    norms, weights, moments = ranks(2).run(use_fairscales_interface, **options)[0]

    net = Net()
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for name, gradient in plain_gradients(straight, two_forwards_then_two_backwards).items():
        net.get_parameter(name).grad = gradient
    limits = [(1e9, 1), (1e9, float("inf")), (0.1, 2)]
    torch.testing.assert_close(
        norms, [nn.utils.clip_grad_norm_(net.parameters(), *x) for x in limits]
    )
    adam.step()
    torch.testing.assert_close(dict(weights), dict(net.state_dict()))
    torch.testing.assert_close(
        moments["state"], {n: adam.state[p] for n, p in net.named_parameters()}
    )


def test_parameters_that_were_frozen_before_wrapping_stay_frozen():
    net = Net()
    net.first.requires_grad_(False)
    model = Fsdp(copy.deepcopy(net), compute_device="cpu")
    for each in (net, model):
        each(inputs(0)).sum().backward()
        torch.optim.AdamW(each.parameters(), 0.1).step()
    torch.testing.assert_close(dict(model.state_dict()), dict(net.state_dict()))


class TwoReentrantParts(Block):
    def forward(self, x):
        for part in (self.up, self.down):
            x = torch.utils.checkpoint.checkpoint(part, x, use_reentrant=True)
        return x


def gradients_with(wrap, loss_of):
    net = Net()
    net.blocks[1] = wrap(TwoReentrantParts())
    model = wrap(net)
    loss_of(model).backward()
    return whole_gradients(model) or {name: p.grad for name, p in net.named_parameters()}


def distillation(model):
    output = model(inputs(0))
    with torch.no_grad():
        teacher = model(inputs(1))
    return (model.first(output) - teacher).square().sum()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("loss_of", [lambda model: model(inputs(0)).sum(), distillation])
def test_reentrant_checkpoints_in_a_unit_and_the_roots_weights_in_a_criterion(loss_of):
    actual = gradients_with(lambda module: Fsdp(module, compute_device="cpu"), loss_of)
    assert relative_error(actual, gradients_with(lambda module: module, loss_of)) < 1e-6


def test_a_parameter_that_is_not_gathered_has_its_shape_and_refuses_use():
    model = sharded_net()
    assert model.first.weight.shape == (5, 5)
    with pytest.raises(ShardingError, match="outside its FSDP unit's forward pass"):
        torch.nn.functional.linear(inputs(0), model.first.weight)


def test_an_illegal_transition_names_the_unit_both_states_and_the_cause():
    model = sharded_net()
    message = (
        "blocks.1 can't start a forward pass in state SUMMON_FULL_PARAMS; it must be in IDLE. "
        "Probably it is used inside summon_full_params()"
    )
    with model.summon_full_params(), pytest.raises(ShardingError, match=re.escape(message)):
        model.blocks[1](inputs(0))


def test_a_weight_that_is_tied_across_units_is_refused():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    b.weight = a.weight
    with pytest.raises(ShardingError, match=r"1\.weight is tied to a parameter of another"):
        Fsdp(nn.Sequential(Fsdp(a), b))


def step_after_running_out_of_memory(mix):
    trainer = mixes.build_trainer(mix)
    gradients = mixes.gradients_at_each_step(trainer)

    def fail(grad):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def sabotage(module, args, output):
        output.register_hook(fail)

    with trainer.model.encoder.layers[1].fc1.register_forward_hook(sabotage):
        assert trainer.train_step(mixes.local_batches(mix, 1)) is None
    trainer.model.state_dict()  # would raise if the failed pass had left a unit in its state
    trainer.train_step(mixes.local_batches(mix, 0))
    return gradients


@pytest.mark.parametrize("offload", [False, True])
def test_a_failed_backward_leaves_nothing_behind(offload, ranks, stock):
    mix = Mix(ranks=1, offload_weights=offload)
    (actual,) = ranks(1).run(step_after_running_out_of_memory, mix)[0]
    assert relative_error(actual, stock(mixes.reference, mix)[0][0]) < 1e-5


def footprints(mix):
    """After 20 and 200 updates: hooks and collectives in a step, and the tensors that are alive."""
    trainer, found = mixes.build_trainer(mix, "--encoder-layers 1 --decoder-layers 1"), []
    samples = mixes.local_batches(mix, 0)
    gc.collect()
    gc.disable()  # what only the collector can free would pile up on a GPU
    try:
        for update in range(1, 201):
            with tracing() as lines:
                trainer.train_step(samples)
            if update in (20, 200):
                tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
                memory = sum(
                    t.untyped_storage().nbytes()
                    for t in tensors
                    if type(t).__name__ != "_NotGathered"
                )
                found.append((Counter(lines), len(tensors), memory))
                del tensors
    finally:
        gc.enable()
    return found


@pytest.mark.parametrize("outside", [False, True])
def test_hooks_and_memory_do_not_grow(outside, ranks):
    mix = Mix(recompute_outside=outside, offload_weights=True, offload_activations=True)
    early, late = ranks(2).run(footprints, mix)[0]
    assert early[0]
    assert late == early


def test_a_modules_own_train_method_is_called():
    class KeepsItsFirstLayerStill(Net):
        def train(self, mode=True):
            super().train(mode).first.eval()

    assert not Fsdp(KeepsItsFirstLayerStill(), compute_device="cpu").train().first.training
