"""The inputs of recomputed modules, in host memory."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from fsdp_mt import devices
from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from tests.support.recomputed import mlp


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


class Widens(nn.Linear):
    """Its output is one wider than its input, so that a tensor's width tells whose it is."""

    def __init__(self, width):
        super().__init__(width, width + 1)

    def forward(self, x, *shared):
        return super().forward(x).tanh() + sum(each.sum() for each in shared)


def offloading(*widths):
    return [checkpoint_wrapper(Widens(width), offload_to_cpu=True) for width in widths]


def transfers(loss_of, layers):
    """The widths that forward downloads. Then backward's uploads, among its replays."""
    events = []

    def recording(name):
        transfer = getattr(devices, name)

        def record(tensor, place):
            events.append(tensor.size(-1))
            return transfer(tensor, place)

        return mock.patch.object(devices, name, record)

    with recording("download"):
        loss = loss_of()
    downloads, events = events, []

    def replay(layer, *args, forward=nn.Linear.forward):
        events.append(f"replay {layers.index(layer)}")
        return forward(layer, *args)

    with recording("upload"), mock.patch.object(nn.Linear, "forward", replay):
        loss.backward()
    return downloads, events


def test_shared_inputs_are_copied_once_and_each_layers_are_fetched_one_layer_ahead():
    layers = offloading(1, 2, 5, 6)

    def encode_and_decode():
        encoded, decoded, mask = torch.ones(1), torch.ones(5), torch.ones(9)
        for layer in layers[:2]:
            encoded = layer(encoded, mask)
        encoded = encoded.softmax(0) * 2  # the stacks are linked through other operations
        for layer in layers[2:]:
            decoded = layer(decoded, encoded, mask)
        return decoded.sum()

    downloads, backward = transfers(encode_and_decode, layers)
    assert downloads == [1, 9, 2, 5, 3, 6]
    assert backward == [
        *(6, 3, 9, 5, 3, 9, "replay 3"),
        *(2, 9, "replay 2"),
        *(1, 9, "replay 1"),
        "replay 0",
    ]


def test_layers_side_by_side_are_fetched_in_the_reverse_order_of_their_calls():
    layers = offloading(1, 1, 1)

    def experts():
        x = torch.ones(1, requires_grad=True) * 2
        return sum(layer(x, torch.ones(5 + n)).sum() for n, layer in enumerate(layers))

    downloads, backward = transfers(experts, layers)
    assert downloads == [1, 5, 6, 7]
    assert backward == [1, 7, 1, 6, "replay 2", 1, 5, "replay 1", "replay 0"]


def test_an_input_that_has_changed_is_copied_again():
    (layer,), x = offloading(2), torch.ones(2)
    plain = Widens(2)
    plain.load_state_dict(layer.state_dict())
    (layer(x).sum() + layer(x.mul_(3)).sum()).backward()
    (plain(x / 3).sum() + plain(x).sum()).backward()
    assert torch.equal(layer.weight.grad, plain.weight.grad)


def test_a_model_fetches_nothing_of_another_model():
    ours, other = offloading(1, 5)
    waiting = other(torch.ones(5))
    assert transfers(lambda: ours(torch.ones(1)).sum(), [ours]) == ([1], [1, "replay 0"])
    waiting.sum().backward()
