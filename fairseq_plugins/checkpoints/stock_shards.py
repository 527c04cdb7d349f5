"""Reads the sharded checkpoints of stock fairseq: a file for each rank, by flat offset."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fairseq_plugins.checkpoints.stored_config import stored_options
from fsdp_mt.errors import DamagedCheckpointError
from fsdp_mt.serialization.stored_tensors import StoredTensor

SHARD_ENDING = re.compile(r"-shard\d+\.pt$")

_State = dict[str, Any]
Shapes = dict[str, torch.Size]


def has_stock_shards(path: Path) -> bool:
    return any(SHARD_ENDING.sub(".pt", p.name) == path.name for p in path.parent.glob("*-shard*"))


def flat_parameters(state: _State) -> Iterator[tuple[str, Shapes]]:
    """Each parameter that fairscale sharded: its key, and the model's parameters that it holds."""
    for unit in state["fsdp_metadata"]["param_metadata"]:
        prefix = f"{unit['fsdp_path']}." if unit["fsdp_path"] else ""
        for key, held in unit["params"].items():
            names = [prefix + name for name in held["names"]]
            yield prefix + key, dict(zip(names, map(torch.Size, held["shapes"]), strict=True))


def join_stock_shards(path: Path, read: Callable[[Path], _State]) -> _State:
    """The shards that stand for `path`, as one full checkpoint whose tensors stay in them."""
    states: list[_State] = []
    while not states or len(states) < _layout(states[0])["distributed_world_size"]:
        shard = path.with_name(f"{path.stem}-shard{len(states)}.pt")
        states.append(read(shard))
        rank, updates = _layout(states[-1])["distributed_rank"], _updates(states[-1])
        if (rank, updates) != (len(states) - 1, _updates(states[0])):
            raise DamagedCheckpointError(
                f"{shard} belongs to another save or rank: it is rank {rank}'s, after {updates} "
                f"updates, and shard 0 was written after {_updates(states[0])}."
            )

    state = dict(states[0])
    flat = dict(flat_parameters(state))
    weights = {name: tensor for name, tensor in state["model"].items() if name not in flat}
    for key, shapes in flat.items():
        weights |= _unflatten([each["model"][key] for each in states], shapes)
    for unit in state.pop("fsdp_metadata")["param_metadata"]:
        prefix = f"{unit['fsdp_path']}." if unit["fsdp_path"] else ""
        weights |= {prefix + to: weights[prefix + of] for of, to in unit["shared_param_info"]}
    state["model"] = weights
    # Unflattened, the optimizer has them in another order than the metadata.
    if state.get("last_optimizer_state") and all("flat_param" in key for key in flat):
        optimizers = [each["last_optimizer_state"] for each in states]
        state["last_optimizer_state"] = _join_optimizers(optimizers, list(flat.values()))
    return state


def _join_optimizers(optimizers: list[_State], flat: list[Shapes]) -> _State:
    named: dict[str, _State] = {}
    for number, values in optimizers[0]["state"].items():
        named |= {name: dict(values) for name in flat[number]}
        for key, value in values.items():
            if isinstance(value, StoredTensor):
                parts = [each["state"][number][key] for each in optimizers]
                for name, tensor in _unflatten(parts, flat[number]).items():
                    named[name][key] = tensor
    group = optimizers[0]["param_groups"][0] | {"params": [n for held in flat for n in held]}
    return optimizers[0] | {"state": named, "param_groups": [group]}


def _unflatten(parts: list[StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
    whole, start, tensors = StoredTensor.join(parts), 0, {}
    for name, shape in shapes.items():
        tensors[name] = whole.part(start, shape)
        start += shape.numel()
    return tensors


def _layout(state: _State) -> _State:
    return stored_options(state, "distributed_training")


def _updates(state: _State) -> int:
    return state["optimizer_history"][-1]["num_updates"]
