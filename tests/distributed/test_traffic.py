"""What a sharded run builds, sends and holds, beyond what its gradients show."""

import gc
from unittest import mock

import pytest
import torch

from tests.support import mixes
from tests.support.mixes import Mix
from tests.support.traffic import traced_update


@pytest.mark.parametrize("our_model", [True, False])
@pytest.mark.parametrize("prefetch", [True, False])
def test_an_update_gathers_each_layer_twice_and_the_root_once(our_model, prefetch, ranks):
    mix = Mix(seed=int(prefetch), our_model=our_model)
    count, lines = ranks(2).run(traced_update, mix)[0]
    assert count == 1 + 2 * (2 * mixes.LAYERS)

    def last(text):
        return max(number for number, line in enumerate(lines) if text in line)

    is_early = last("decoder.layers.0 | all-gather") < last("decoder.layers.1 | reduce-scatter")
    assert is_early == prefetch


def build_and_watch():
    """The initial weights, and the most layers that were whole at once."""
    from fairseq_plugins.models import stacks

    wrap, counts = stacks.fsdp_wrap, []

    def count_then_wrap(layer):
        shaped = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
        counts.append(sum(param.shape == (40, 16) for param in shaped))
        return wrap(layer)

    with mock.patch.object(stacks, "fsdp_wrap", count_then_wrap):
        wide = "--encoder-ffn-embed-dim 40 --decoder-ffn-embed-dim 40"
        return mixes.build_trainer(Mix(), wide).model.state_dict(), counts


def test_layers_are_whole_one_at_a_time_and_start_the_same_on_any_ranks(ranks):
    expected, _ = ranks(1).run(build_and_watch)[0]
    for size in (2, 3):
        weights, counts = ranks(size).run(build_and_watch)[0]
        assert counts == [1] * 2 * mixes.LAYERS
        for name in (name for name in expected if name.endswith(("weight", "bias"))):
            assert torch.equal(weights[name], expected[name]), name
