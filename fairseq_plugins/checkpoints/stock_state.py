"""Gives names to an optimizer's state that has torch's numbers, as stock fairseq writes it."""

from collections.abc import Mapping
from typing import Any

import torch

from fairseq_plugins.checkpoints.stock_shards import flat_parameters
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import flat_part, read_all

_State = dict[str, Any]

# fairseq's encoder layers hold these unused copies of their weights, and so do its checkpoints.
FAST_PATH_COPIES = tuple(
    f"{name}_{kind}"
    for name in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
)


def without_copies(tensors: Mapping[str, Any]) -> _State:
    """Leave out the unused copies of encoder layers, which are known by the `fc1` beside them."""

    def is_copy(name: str) -> bool:
        layer, _, leaf = name.rpartition(".")
        return leaf in FAST_PATH_COPIES and f"{layer}.fc1.weight" in tensors

    return {name: tensor for name, tensor in tensors.items() if not is_copy(name)}


def is_named(optimizer: _State) -> bool:
    groups = optimizer.get("param_groups", ())
    return any(isinstance(key, str) for group in groups for key in group["params"])


def named_optimizer_state(state: _State, trained: list[str]) -> _State:
    """The checkpoint's optimizer state by parameter name, for a run that trains these."""
    saved = state["last_optimizer_state"]
    if not is_named(saved):
        saved = _with_names(state, trained)
    groups = [
        group | {"params": list(without_copies(dict.fromkeys(group["params"])))}
        for group in saved["param_groups"]
    ]
    return saved | {"param_groups": groups}


def with_plain_moments(optimizer: _State) -> _State:
    """With `--fp16-adam-stats`, FusedAdamV1 stores each moment divided by a scale of its own."""

    def unscale(values: _State) -> _State:
        plain = dict(values)
        for key in ("exp_avg", "exp_avg_sq"):
            if (scale := plain.pop(f"{key}_scale", None)) is not None:
                plain[key] = read_all(plain[key]).float() * scale
        return plain

    return optimizer | {"state": {name: unscale(each) for name, each in optimizer["state"].items()}}


def _with_names(state: _State, trained: list[str]) -> _State:
    saved, weights = state["last_optimizer_state"], state["model"]
    if "fsdp_metadata" in state:  # unit by unit
        order = [name for _, shapes in flat_parameters(state) for name in shapes]
    else:  # in the order of the weights, unused copies included
        numbered = set(weights) - set(without_copies(weights)) | set(trained)
        order = [name for name in weights if name in numbered]
    shapes = {name: weights[name].shape for name in order}

    groups, named = saved.get("param_groups", ()), None
    if len(groups) == 1 and len(groups[0]["params"]) == len(order):
        names = dict(zip(groups[0]["params"], order, strict=True))
        named = {names[number]: values for number, values in saved["state"].items()}
    elif len(groups) == 1 and len(groups[0]["params"]) == 1 and saved["state"]:
        named = _unflatten(next(iter(saved["state"].values())), shapes)
    if named is None or not all(_fits(values, shapes[name]) for name, values in named.items()):
        raise CheckpointError("Its optimizer's state has no names, and is for other parameters.")
    if "fsdp_metadata" in state and _has_one_moment_twice(named):
        raise CheckpointError("Stock FSDP on CPU ranks has saved one of Adam's moments as both.")
    return saved | {"state": named, "param_groups": [groups[0] | {"params": order}]}


def _unflatten(values: _State, shapes: Mapping[str, torch.Size]) -> dict[str, _State] | None:
    """With `--fp16`, fairseq steps one tensor that holds all parameters."""
    flat = {key: value for key, value in values.items() if getattr(value, "ndim", 0) > 0}
    if any(value.numel() != sum(map(torch.Size.numel, shapes.values())) for value in flat.values()):
        return None
    named, start = {}, 0
    for name, shape in shapes.items():
        named[name] = values | {key: flat_part(value, start, shape) for key, value in flat.items()}
        start += shape.numel()
    return named


def _fits(values: _State, shape: torch.Size) -> bool:
    """Adafactor's factors have fewer dimensions than their parameter."""
    tensors = [value for value in values.values() if getattr(value, "ndim", 0) > 0]
    return all(value.shape in (shape, shape[:-1], shape[:-2] + shape[-1:]) for value in tensors)


def _has_one_moment_twice(named: Mapping[str, _State]) -> bool:
    moments = [(v["exp_avg"], v["exp_avg_sq"]) for v in named.values() if "exp_avg_sq" in v]
    return any(bool(first.any()) and torch.equal(first, second) for first, second in moments[:3])
