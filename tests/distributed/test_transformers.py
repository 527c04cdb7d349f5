"""`checkpoint_wrapper` on the layers of transformers models that fill a key/value cache."""

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as TorchFsdp
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.torch_compat import backward_pass
from tests.support.compare import relative_error
from tests.support.nets import whole_gradients

DECODER = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_dropout": 0.2,
}


def build(name):
    """The model and its lists of layers."""
    torch.manual_seed(0)
    if name == "M2M100":
        sizes = {"layers": 2, "ffn_dim": 24, "attention_heads": 2, "layerdrop": 0}
        sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = transformers.M2M100Config(vocab_size=40, d_model=16, **sides)
        model = transformers.M2M100ForConditionalGeneration(config)
        return model, [model.model.encoder.layers, model.model.decoder.layers]
    if name == "Mistral":
        model = transformers.MistralForCausalLM(
            transformers.MistralConfig(**DECODER, sliding_window=4)
        )
    else:
        model = transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**DECODER, num_local_experts=4)
        )
    return model, [model.model.layers]


def unsharded(model, stacks):
    return model, lambda: {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def our_fsdp(model, stacks):
    for layers in stacks:
        for index, layer in enumerate(layers):
            layers[index] = FullyShardedDataParallel(layer)
    model = FullyShardedDataParallel(model)
    return model, lambda: whole_gradients(model)


def torch_fully_shard(model, stacks):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*(layer for layers in stacks for layer in layers), model]:
        fully_shard(module, mesh=mesh)
    return model, lambda: {name: p.grad.full_tensor() for name, p in model.named_parameters()}


def torch_fsdp(model, stacks):
    policy = ModuleWrapPolicy({type(layers[0]) for layers in stacks})
    model = TorchFsdp(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )

    def gradients():
        with TorchFsdp.summon_full_params(model, with_grads=True):
            return {name: param.grad.clone() for name, param in model.named_parameters()}

    return model, gradients


def gradients_and_cache(name, shard, recompute, in_two_parts):
    """Every rank takes the same batch, so that the mean gradient is that of one."""
    model, stacks = build(name)
    not_replayed = {layer.self_attn for layers in stacks for layer in layers}

    def note_replay(attention, args):
        if backward_pass() != -1:
            not_replayed.discard(attention)

    for layer in (layer for layers in stacks for layer in layers):
        if recompute:
            checkpoint_wrapper(layer)
        layer.self_attn.register_forward_pre_hook(note_replay)
    model, gradients = shard(model, stacks)

    torch.manual_seed(1)
    source, tokens = torch.randint(4, 40, (2, 3, 6))
    cache, loss = None, 0
    for part in tokens.chunk(2 if in_two_parts else 1, dim=1):
        inputs = (
            {"input_ids": source, "decoder_input_ids": part}
            if name == "M2M100"
            else {"input_ids": part}
        )
        output = model(**inputs, past_key_values=cache, use_cache=True)
        cache, loss = output.past_key_values, loss + output.logits.square().mean()
    loss.backward()

    own = getattr(cache, "self_attention_cache", cache)
    keys = [layer.keys.detach() for layer in own.layers]
    return gradients(), keys, cache.get_seq_length(), len(not_replayed)


@pytest.mark.parametrize(
    ("shard", "in_two_parts"),
    [
        (unsharded, False),
        (unsharded, True),
        (our_fsdp, False),
        (our_fsdp, True),
        (torch_fully_shard, False),
        (torch_fsdp, False),
    ],
)
@pytest.mark.parametrize("name", ["M2M100", "Mistral", "Mixtral"])
def test_gradients_and_cache_are_as_without_checkpointing(name, shard, in_two_parts, ranks):
    expected, expected_keys, _, _ = gradients_and_cache(name, unsharded, False, in_two_parts)
    results = ranks(2).run(gradients_and_cache, name, shard, True, in_two_parts)
    gradients, keys, length, not_replayed = results[0]

    assert not_replayed == 0
    assert length == 6
    torch.testing.assert_close(keys, expected_keys)
    assert relative_error(gradients, expected) < 1e-5
