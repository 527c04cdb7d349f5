"""`--keep-on-device`: the bytes that cross the bus, and the collectives of an update."""

import collections
import traceback
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_mt import devices
from tests.support import mixes, toys
from tests.support.compare import assert_same_bits, assert_same_updates, relative_error
from tests.support.logs import logged
from tests.support.mixes import Mix
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, refusal, train
from tests.support.traffic import traced_update

KEEPS = ["none", "shards", "whole"]


class Bus(TorchDispatchMode):
    """On a CPU rank, the host's memory is what `devices.host_buffer` has made."""

    def __init__(self):
        super().__init__()
        self.buffers, self.bytes, self.strays = [], 0, []

    def host_buffer(self, *args, make=devices.host_buffer):
        self.buffers.append(make(*args))
        return self.buffers[-1]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:
            return result
        hosts = {buffer.untyped_storage().data_ptr() for buffer in self.buffers}
        tensors = [x for x in tree_leaves((args, result)) if type(x) in _PLAIN and not x.is_sparse]
        if len({x.untyped_storage().data_ptr() in hosts for x in tensors}) > 1:
            self.bytes += max(x.nbytes for x in tensors)  # a copy that casts sends the wider type
            if not any(frame.filename == devices.__file__ for frame in traceback.extract_stack()):
                self.strays.append(str(func))
        return result


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def bytes_a_parameter(mix):
    """In the micro-batches of a second update. The optimizer's step is all on the host."""
    bus = Bus()
    with mock.patch.object(devices, "host_buffer", bus.host_buffer):
        trainer = mixes.build_trainer(mix)
        trainer.train_step(mixes.local_batches(mix, 0))
        update = trainer._update

        def off_the_bus(*args):
            with torch.utils._python_dispatch._disable_current_modes():
                return update(*args)

        trainer._update = off_the_bus
        with bus:
            trainer.train_step(mixes.local_batches(mix, 1))
    return bus.bytes / sum(param.numel() for param in trainer.model.parameters()), bus.strays


@pytest.mark.parametrize(
    ("keep", "least", "most"), [("none", 31, 32), ("shards", 6, 6), ("whole", 6, 6)]
)
def test_the_bytes_that_cross_the_bus_in_an_update(keep, least, most, ranks):
    mix = Mix(keep=keep, offload_weights=True, accumulation=4, precision="bf16")
    for count, strays in ranks(2).run(bytes_a_parameter, mix):
        assert least <= count <= most
        assert strays == []


@pytest.mark.parametrize("more", [{}, {"our_model": False}, mixes.GRAPHED | {"row_width": 16}])
def test_whole_gathers_and_reduces_each_unit_once_in_an_update(more, ranks):
    mix = Mix(**{"keep": "whole", "accumulation": 4, "offload_weights": True} | more)
    _, lines = ranks(2).run(traced_update, mix)[0]
    for kind in ("all-gather", "reduce-scatter"):
        units = collections.Counter(line.split(" | ")[1] for line in lines if kind in line)
        assert list(units.values()) == [1] * (1 + 2 * mixes.LAYERS)


def gradient_of_copies(mix, count):
    trainer = mixes.build_trainer(mix, "--clip-norm 0")
    gradients = mixes.gradients_at_each_step(trainer)
    trainer.train_step([toys.batch(3)] * count)
    return gradients[0]


@pytest.mark.parametrize("keep", KEEPS)
def test_16_bit_gradients_are_summed_in_fp32(keep, ranks):
    mix = Mix(ranks=1, keep=keep, offload_weights=True, precision="bf16")
    once, often = (ranks(1).run(gradient_of_copies, mix, count)[0] for count in (1, 7))
    assert relative_error(often, once) < 1e-6


def losses_around_changes(mix):
    trainer, sample = mixes.build_trainer(mix), toys.batch(3)
    model, before = trainer.model, trainer.model.state_dict()

    def loss():
        return trainer.valid_step(sample)["loss"]

    losses = [loss()]
    trainer.train_step([sample, sample])
    losses.append(loss())
    trainer.strategy.load_weights(before)
    losses.append(loss())
    with trainer.strategy.tree.update():
        loss()
        with model.summon_full_params():
            model.decoder.layers[0].fc2.weight.data.mul_(9)
        losses.append(loss())
    return losses


@pytest.mark.parametrize("keep", KEEPS)
def test_no_copy_outlives_a_step_a_load_or_a_summon(keep, ranks):
    actual, expected = (
        ranks(1).run(losses_around_changes, Mix(ranks=1, precision="bf16", **savers))[0]
        for savers in ({"keep": keep, "offload_weights": True}, {})
    )
    assert actual == expected
    assert len(set(actual)) == 3


@pytest.mark.parametrize("keep", ["shards", "whole"])
def test_a_dropped_update_leaves_no_sum_behind(keep, ranks, stock):
    mix = Mix(ranks=1, keep=keep, offload_weights=True, accumulation=2)
    (actual,) = ranks(1).run(step_after_a_failed_second_batch, mix)[0]
    assert relative_error(actual, stock(mixes.reference, mix)[0][0]) < 1e-5


def step_after_a_failed_second_batch(mix):
    trainer = mixes.build_trainer(mix)
    gradients = mixes.gradients_at_each_step(trainer)
    failures = mock.Mock(side_effect=[None, torch.OutOfMemoryError("CUDA out of memory")])
    with trainer.model.encoder.register_forward_pre_hook(failures):
        assert trainer.train_step(mixes.local_batches(mix, 1)) is None
    trainer.train_step(mixes.local_batches(mix, 0))
    return gradients


# fp16 overflows at first, and an epoch of 11 batches ends in dummies.
EVENTFUL = (
    "--update-freq 2 --max-tokens 230 --sampling-method concat --store-ema --fp16 "
    "--fp16-init-scale 4096 --clip-norm 0.5"
)


def test_a_run_resumes_with_any_other_setting(data, ranks, tmp_path):
    def run(name, more):
        command = flags(data, tmp_path / name, PLUGIN, OURS, SAVERS, EVENTFUL, more)
        return ranks(2).run(logged, command)[0]

    expected = run("plain", "--max-update 8")
    assert expected["train"][-1]["loss_scale"] < 4096
    legs = ["--keep-on-device whole", "--cuda-graph", "--keep-on-device shards", ""]
    actual = [run("legs", f"{leg} --max-update {2 * n}") for n, leg in enumerate(legs, 1)]
    assert_same_updates([u for leg in actual for u in leg["updates"]], expected["updates"], 5e-3)
    assert actual[-1]["valid"][-1]["loss"] == pytest.approx(expected["valid"][-1]["loss"], 5e-3)


def test_with_whole_a_resumed_run_has_the_same_bits_and_scores(prepared, ranks, tmp_path):
    def run(name, until):
        more = "--keep-on-device whole --update-freq 2 --bf16 --store-ema --dropout 0.1"
        search = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 4}'"""
        command = flags(prepared, tmp_path / name, PLUGIN, OURS, SAVERS, more, search)
        return ranks(2).run(logged, f"{command} --max-update {until}", 0)[0]["valid"][-1]

    run("a", 2)
    assert run("a", 4)["chrf"] == run("b", 4)["chrf"]
    assert_same_bits(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--keep-on-device whole", "needs --ddp-backend fully_sharded"),
        (f"{SAVERS} --keep-on-device all", "can't be 'all'. Use none, shards or whole"),
    ],
)
def test_what_cannot_work_is_refused(options, message, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, options)
    assert message in ranks(1).run(refusal, train, command)[0]
