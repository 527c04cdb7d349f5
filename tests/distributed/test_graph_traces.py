"""Every replay of `--cuda-graph` makes the same kernels, as a trace on a CPU shows."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import mixes, toys
from tests.support.captures import traced_replays
from tests.support.mixes import GRAPH


def train_under_trace(mix, trap=None):
    """Other batches, loss scales and dummies. Returns the traces' lengths and the logged losses."""
    trainer = mixes.build_trainer(mix, "--fp16-scale-window 1 --report-accuracy")
    scales, losses = set(), []
    with traced_replays() as traces, contextlib.ExitStack() as stack:
        for update in range(4):
            if trap and update == 1:
                stack.enter_context(TRAPS[trap][0](trainer))
            scales.add(trainer.optimizer.scaler.loss_scale)
            samples = [toys.batch(update), toys.batch(9 + update), {}]
            losses.append(trainer.train_step(samples)["loss"])
    assert len(scales) > 1
    return list(map(len, traces)), losses


TRACED = replace(GRAPH, precision="fp16", dropout=0.3)


@pytest.mark.parametrize(
    "more", [{}, {"policy": None, "tied": False, "freeze": "fc1"}, {"offload_weights": True}]
)
def test_every_replay_makes_the_same_kernels_and_reads_nothing(more, ranks):
    lengths, _ = ranks(1).run(train_under_trace, replace(TRACED, **more))[0]
    assert len(lengths) == 1 + 3 * 3
    assert lengths[0] > 200


def before_the_decoder(action):
    """A trap in the model's forward pass."""

    def plant(trainer):
        def hook(module, args):
            return (action(args[0], trainer),)

        return trainer.model.decoder.layer_norm.register_forward_pre_hook(hook)

    return plant


def python_weight(trainer):
    """The loss scale, and a dummy batch's 0, as Python's numbers."""
    graphed, run = trainer.strategy.graph, trainer.strategy.graph.run
    loss_of, weights = graphed._loss_of, []

    def scaled(*args):
        loss, *rest = loss_of(*args)
        return loss * weights[-1], *rest

    def noting(batch, labels, weight):
        weights.append(weight)
        return run(batch, labels, 1.0)

    return mock.patch.multiple(graphed, run=noting, _loss_of=scaled)


def sums_that_start_as_none(trainer):
    graphed, begin = trainer.strategy.graph, trainer.strategy.graph.begin_update

    def without_lasting_sums():
        begin()
        for gradient in graphed._gradients:
            gradient.drop_sums()

    return mock.patch.object(graphed, "begin_update", without_lasting_sums)


def new_sinusoids(x, trainer):
    positions = trainer.model.decoder.embed_positions
    positions.weights = torch.cat([positions.weights, positions.weights[:1]])
    return x


@contextlib.contextmanager
def layer_drop(trainer):
    from fairseq_plugins.models.layer_drop import KeyedLayerDrop

    layers = trainer.model.encoder.layers
    layers.__class__, layers.p = KeyedLayerDrop, 0.5
    trainer._layer_drops.append(layers)
    yield


@contextlib.contextmanager
def hosts_masks(trainer):
    trainer.model.decoder.dropout_module.by_torch = False
    with mock.patch("fsdp_mt.nn.dropout._NUMPY_PAYS_FROM", 0):
        yield


REPEATS, READS = "a graph would repeat", "a graph can't read"
TRAPS = {
    "a new generator": (
        before_the_decoder(lambda x, _: x * torch.rand((), generator=torch.Generator())),
        "only from the default generator",
    ),
    "item": (before_the_decoder(lambda x, _: x + 0 * x.isnan().sum().item()), READS),
    "unique": (before_the_decoder(lambda x, _: x + 0 * x[0].detach().unique()[0]), READS),
    "nonzero": (before_the_decoder(lambda x, _: x + 0 * x.nonzero()[0, 0]), READS),
    "masks from the host": (hosts_masks, "a graph would freeze"),
    "the loss's weight in Python": (python_weight, REPEATS),
    "gradients that start as None": (sums_that_start_as_none, REPEATS),
    "a table that grows": (before_the_decoder(new_sinusoids), REPEATS),
    "LayerDrop": (layer_drop, REPEATS),
}


def failure_of(trap):
    with pytest.raises(AssertionError) as failure:
        train_under_trace(TRACED, trap)
    return str(failure.value)


@pytest.mark.parametrize("trap", TRAPS)
def test_the_trace_catches_a_planted_trap(trap, ranks):
    assert TRAPS[trap][1] in ranks(1).run(failure_of, trap)[0]
