"""Sharded updates leave nothing behind, whether they succeed or fail."""

import gc
from collections import Counter

import pytest
import torch
import torch.utils.checkpoint

from tests.support import mixes
from tests.support.compare import relative_error
from tests.support.mixes import Mix
from tests.support.traces import tracing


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
