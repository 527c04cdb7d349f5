"""`fsdp_transformer` as a pipeline: its layers in a row, and what travels between them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from fairseq import utils
from torch import Tensor, nn

from fairseq_plugins.models.stacks import Pass
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.side import Side
from fsdp_mt.nn.packing import Packing
from fsdp_mt.pipeline.pipe import CheckedPipe, Spec, Stage, Tensors
from fsdp_mt.pipeline.placement import Placement, with_same_weights

_GRIDS = {"source": ("rows", "source length"), "target": ("rows", "target length")}
_PARTS = ("tokens", "positions", "segments")  # of a Side, which travel as grids


def _specs(side: str, *parts: str) -> dict[str, Spec]:
    return {f"{side}_{part}": Spec(_GRIDS[side], torch.long) for part in parts}


class _Layer(NamedTuple):
    """One of the things that `--pipeline-balance` counts."""

    run: Callable[[Pass], None]
    modules: list[nn.Module]
    gives: dict[str, Spec]  # what later layers need
    multiplies: bool  # or only looks its weights up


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
    shares_rows: bool,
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
        Stage(functools.partial(_run_stage, group, shares_rows), group[-1].gives, device)
        for group, device in zip(groups, devices, strict=True)
    ]
    takes = {n: s for part in _PARTS for side in _GRIDS for n, s in _specs(side, part).items()}
    pipe = CheckedPipe(takes, stages, chunks, checkpoint)
    model.features = functools.partial(_features, model, pipe)
    _prepare_for_generation(model.encoder, model.decoder, devices[-1])
    return placement


def _features(
    model: Any, pipe: CheckedPipe, source: Tensor, target: Tensor, batch: PackedBatch | None
) -> tuple[Tensor, dict[str, Any]]:
    """Pipe cuts a batch by its rows, so the stages compute the padding too."""
    if batch is None:
        sides = [Side.of(grid, model.decoder.padding_idx) for grid in (source, target)]
    else:
        sides = [batch.source, batch.target]
    grids: Tensors = {}
    for name, side in zip(_GRIDS, sides, strict=True):
        parts = (side.packing.unpack(side.tokens), side.packing.unpack(side.positions))
        grids |= dict(zip(_specs(name, *_PARTS), (*parts, side.segments), strict=True))
    pipe.train(model.training)
    features = pipe(grids)["target"]
    return features if batch is None else batch.target.packing.pack(features), {"attn": [None]}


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


def _run_stage(layers: list[_Layer], shares_rows: bool, tensors: Tensors) -> Tensors:
    """Each stage makes its own biases: a float tensor that travelled would be given a gradient."""
    state = Pass(_side(tensors, "source", shares_rows), _side(tensors, "target", shares_rows))
    if "source" in tensors:
        state.encoded = state.source.packing.pack(tensors["source"])
    if "target" in tensors:
        state.decoded = state.target.packing.pack(tensors["target"])
    for layer in layers:
        layer.run(state)
    made = {"source": state.encoded, "target": state.decoded}
    rows = len(state.source.segments)
    return tensors | {n: x.unflatten(0, (rows, -1)) for n, x in made.items() if x is not None}


def _side(tensors: Tensors, name: str, shares_rows: bool) -> Side:
    segments = tensors[f"{name}_segments"]
    # Tokens and positions travel only as far as their embedding.
    tokens, positions = (tensors.get(f"{name}_{part}", segments[:0]) for part in _PARTS[:2])
    return Side(
        tokens.flatten(), positions.flatten(), segments, Packing(segments.shape), shares_rows
    )


def _layers(model: Any) -> list[_Layer]:
    encoder, decoder = model.encoder, model.decoder
    dtype = encoder.embed_tokens.weight.dtype

    def states(side: str, width: int) -> dict[str, Spec]:
        return {side: Spec((*_GRIDS[side], width), dtype)}

    source = states("source", encoder.embed_tokens.embedding_dim) | _specs("source", "segments")
    encoding = source | _specs("target", *_PARTS)
    decoding = source | states("target", decoder.embed_dim) | _specs("target", "segments")

    def embedding(stack: Any) -> list[nn.Module]:
        return _present(stack.embed_tokens, stack.embed_positions, stack.layernorm_embedding)

    def in_encoder(step: Callable[[Pass], None]) -> Callable[[Pass], None]:
        return functools.partial(_in_encoder, decoder, step)

    def step(stack: Any, layer: nn.Module) -> Callable[[Pass], None]:
        return functools.partial(_apply_if_kept, stack, layer)

    ending = _present(decoder.layer_norm, decoder.project_out_dim, decoder.output_projection)
    return [
        _Layer(in_encoder(encoder.embed), embedding(encoder), encoding, False),
        *(
            _Layer(in_encoder(step(encoder, layer)), [layer], encoding, True)
            for layer in encoder.layers.children()
        ),
        _Layer(in_encoder(encoder.finish), _present(encoder.layer_norm), encoding, False),
        _Layer(decoder.embed, embedding(decoder), decoding, False),
        *(
            _Layer(step(decoder, layer), [layer], decoding, True)
            for layer in decoder.layers.children()
        ),
        _Layer(decoder.finish, ending, states("target", decoder.output_embed_dim), True),
    ]


def _present(*modules: nn.Module | None) -> list[nn.Module]:
    return [module for module in modules if module is not None]


def _kept(stack: Any) -> list[nn.Module]:
    """The layers that LayerDrop leaves. They are the same throughout an update."""
    return list(stack.layers)


def _apply_if_kept(stack: Any, layer: nn.Module, state: Pass) -> None:
    if layer in _kept(stack):
        stack.apply_layer(layer, state)


def _in_encoder(decoder: Any, step: Callable[[Pass], None], state: Pass) -> None:
    # If nothing reads the source, Pipe would still send zeros back, and Adam would step on them.
    with torch.set_grad_enabled(torch.is_grad_enabled() and bool(_kept(decoder))):
        step(state)
