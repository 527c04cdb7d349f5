"""`fsdp_transformer` as a pipeline: its layers in a row, and what travels between them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from fairseq import utils
from torch import Tensor, nn

from fsdp_mt.nn.attention import attention_bias
from fsdp_mt.pipeline.pipe import CheckedPipe, Spec, Stage, Tensors
from fsdp_mt.pipeline.placement import Placement, with_same_weights

_SOURCE, _TARGET = ("sentences", "source length"), ("sentences", "target length")
_TOKENS = {"source_tokens": Spec(_SOURCE, torch.long), "target_tokens": Spec(_TARGET, torch.long)}


class _Layer(NamedTuple):
    """One of the things that `--pipeline-balance` counts."""

    run: Callable[[Tensors], None]  # adds to the micro-batch's tensors, or replaces some
    modules: list[nn.Module]
    gives: dict[str, Spec]  # what later layers need
    multiplies: bool  # or only looks its weights up


def count_layers(encoder_layers: int, decoder_layers: int) -> int:
    """As in fairseq's own pipeline, each stack has an embedding before it and an end after it."""
    return encoder_layers + decoder_layers + 4


def layer_costs(model: Any) -> list[int]:
    """A weight costs 1 for its memory, and 1 more if every token is multiplied by it."""
    return [
        sum(param.numel() for module in layer.modules for param in module.parameters())
        * (1 + layer.multiplies)
        for layer in _layers(model)
    ]


def make_pipeline(
    model: Any,
    balance: Sequence[int],
    devices: Sequence[torch.device],
    chunks: int,
    checkpoint: str,
) -> Placement:
    """Spread the model over the devices, in place, and send its forward pass through a Pipe.

    Its encoder and decoder can still be called, as a generator does. They then visit the devices
    in turn, with arguments and results on the last one.
    """
    if model.decoder.embed_tokens is model.encoder.embed_tokens:
        model.decoder.embed_tokens = with_same_weights(model.encoder.embed_tokens)
    remaining = iter(_layers(model))
    groups = [list(itertools.islice(remaining, size)) for size in balance]
    modules = [[module for layer in group for module in layer.modules] for group in groups]
    placement = Placement(modules, devices)
    model.register_load_state_dict_post_hook(lambda *_: placement.refresh_copies())

    stages = [
        Stage(functools.partial(_run_stage, group), group[-1].gives, device)
        for group, device in zip(groups, devices, strict=True)
    ]
    pipe = CheckedPipe(_TOKENS, stages, chunks, checkpoint)
    model.forward = functools.partial(_forward, model, pipe)
    _prepare_for_generation(model.encoder, model.decoder, devices[-1])
    return placement


def _forward(
    model: Any,
    pipe: CheckedPipe,
    src_tokens: Tensor,
    src_lengths: Tensor,
    prev_output_tokens: Tensor,
    features_only: bool = False,
    **ignored: Any,
) -> tuple[Tensor, dict[str, Any]]:
    """The last stage's projection is left until here, as the chunked loss makes its own logits."""
    pipe.train(model.training)
    features = pipe({"source_tokens": src_tokens, "target_tokens": prev_output_tokens})["target"]
    return features if features_only else model.decoder.output_layer(features), {"attn": [None]}


def _prepare_for_generation(encoder: Any, decoder: Any, home: torch.device) -> None:
    """A generator calls these methods directly, so hooks on the two modules would not run."""

    def with_results_at_home(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return utils.apply_to_sample(lambda tensor: tensor.to(home), method(*args, **kwargs))

        return call

    encoder.skips_padding = False  # a packing lies on one device
    encoder.forward = with_results_at_home(encoder.forward)
    decoder.extract_features = with_results_at_home(decoder.extract_features)
    reorder = decoder.reorder_incremental_state
    # The caches lie on several devices, and only the host's indices serve them all.
    decoder.reorder_incremental_state = lambda state, new_order: reorder(
        state, new_order.to("cpu", copy=True)
    )


def _run_stage(layers: list[_Layer], tensors: Tensors) -> Tensors:
    for layer in layers:
        layer.run(tensors)
    return tensors


def _layers(model: Any) -> list[_Layer]:
    encoder, decoder = model.encoder, model.decoder
    dtype = encoder.embed_tokens.weight.dtype
    source = {
        "source": Spec((*_SOURCE, encoder.embed_tokens.embedding_dim), dtype),
        "source_padding": Spec(_SOURCE, torch.bool),
    }
    encoding = source | {"target_tokens": _TOKENS["target_tokens"]}
    decoding = source | {
        "target": Spec((*_TARGET, decoder.embed_dim), dtype),
        "target_padding": Spec(_TARGET, torch.bool),
    }
    features = {"target": Spec((*_TARGET, decoder.output_embed_dim), dtype)}

    def embedding(stack: Any) -> list[nn.Module]:
        return _present(stack.embed_tokens, stack.embed_positions, stack.layernorm_embedding)

    def encoder_part(step: Any, *args: Any) -> Callable[[Tensors], None]:
        return functools.partial(_in_encoder, decoder, functools.partial(step, encoder, *args))

    def decoder_part(step: Any, *args: Any) -> Callable[[Tensors], None]:
        return functools.partial(step, decoder, *args)

    ending = _present(decoder.layer_norm, decoder.project_out_dim, decoder.output_projection)
    return [
        _Layer(encoder_part(_embed_source), embedding(encoder), encoding, False),
        *(
            _Layer(encoder_part(_encode, layer), [layer], encoding, True)
            for layer in encoder.layers.children()
        ),
        _Layer(encoder_part(_end_encoder), _present(encoder.layer_norm), encoding, False),
        _Layer(decoder_part(_embed_target), embedding(decoder), decoding, False),
        *(
            _Layer(decoder_part(_decode, layer), [layer], decoding, True)
            for layer in decoder.layers.children()
        ),
        _Layer(decoder_part(_end_decoder), ending, features, True),
    ]


def _present(*modules: nn.Module | None) -> list[nn.Module]:
    return [module for module in modules if module is not None]


def _kept(stack: Any) -> list[nn.Module]:
    """The layers that LayerDrop leaves. They are the same throughout an update."""
    return list(stack.layers)


def _in_encoder(decoder: Any, step: Callable[[Tensors], None], tensors: Tensors) -> None:
    # If nothing reads the source, Pipe would still send zeros back, and Adam would step on them.
    with torch.set_grad_enabled(torch.is_grad_enabled() and bool(_kept(decoder))):
        step(tensors)


def _embed_source(encoder: Any, tensors: Tensors) -> None:
    tensors["source"], _ = encoder.forward_embedding(tensors["source_tokens"])
    tensors["source_padding"] = tensors["source_tokens"].eq(encoder.padding_idx)


def _encode(encoder: Any, layer: nn.Module, tensors: Tensors) -> None:
    if layer in _kept(encoder):
        tensors["source"] = layer(tensors["source"], _source_bias(tensors))


def _end_encoder(encoder: Any, tensors: Tensors) -> None:
    for module in _present(encoder.layer_norm):
        tensors["source"] = module(tensors["source"])


def _embed_target(decoder: Any, tensors: Tensors) -> None:
    tensors["target"] = decoder._embed(tensors["target_tokens"], None)
    tensors["target_padding"] = tensors["target_tokens"].eq(decoder.padding_idx)


def _decode(decoder: Any, layer: nn.Module, tensors: Tensors) -> None:
    if layer in _kept(decoder):
        source = (tensors["source"], _source_bias(tensors))
        tensors["target"], _ = layer(tensors["target"], _target_bias(tensors), *source, None, False)


def _end_decoder(decoder: Any, tensors: Tensors) -> None:
    for module in _present(decoder.layer_norm, decoder.project_out_dim):
        tensors["target"] = module(tensors["target"])


# Each stage makes its own biases: a float tensor that travelled would be given a gradient.
def _source_bias(tensors: Tensors) -> Tensor:
    if "source_bias" not in tensors:
        hidden = tensors["source_padding"][:, None, None]  # (batch, 1, 1, keys)
        tensors["source_bias"] = attention_bias(hidden, tensors["source"].dtype)
    return tensors["source_bias"]


def _target_bias(tensors: Tensors) -> Tensor:
    if "target_bias" not in tensors:
        padding = tensors["target_padding"]
        steps = torch.arange(padding.size(1), device=padding.device)
        hidden = padding[:, None, None] | (steps > steps[:, None])  # (batch, 1, queries, keys)
        tensors["target_bias"] = attention_bias(hidden, tensors["target"].dtype)
    return tensors["target_bias"]
