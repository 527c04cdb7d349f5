"""An optimizer's state dict, whole and with parameter names where torch puts numbers.

The optimizer may step a plain model's parameters, the master shards, their slices, or copies.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import own_copy
from fsdp_mt.sharding.shard_layout import Entry, Layout


def name_state(layout: Layout, optimizer: Any, gather: bool = True) -> dict[str, Any]:
    """The state by name, with its sharded tensors as `Layout.collect` gives them."""
    local = optimizer.state_dict()
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    slices: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # by key, then by name
    groups = []
    for group, saved in zip(optimizer.param_groups, local["param_groups"], strict=True):
        members: set[Entry] = set()
        for param, number in zip(group["params"], saved["params"], strict=True):
            entries = layout.entries_of(param)
            members.update(entries)
            for key, value in local["state"].get(number, {}).items():
                if _is_per_element(key, value):
                    slices[key].update(split_among(value, entries))
                else:
                    for entry in entries:
                        state[entry.name][key] = value
        groups.append(saved | {"params": [e.name for e in layout.trained() if e in members]})
    for key in sorted(slices):
        for name, whole in layout.collect(slices[key], gather).items():
            state[name][key] = whole
    return local | {"state": dict(state), "param_groups": groups}


def shard_state(
    layout: Layout, whole: Mapping[str, Any], params: Sequence[torch.Tensor]
) -> dict[str, Any]:
    """The reverse, for an optimizer of `params`. It copies this rank's slices alone."""
    saved = {name for group in whole["param_groups"] for name in group["params"]}
    if differing := sorted(saved ^ {entry.name for entry in layout.trained()}):
        raise CheckpointError(
            f"The optimizer's state is for other trained parameters: {len(differing)} differ, such "
            f"as {differing[0]}."
        )
    state, groups = {}, []
    for group in whole["param_groups"]:
        names = set(group["params"])
        numbers = [n for n, p in enumerate(params) if layout.entries_of(p)[0].name in names]
        groups.append(group | {"params": numbers})
        for number in numbers:
            param = params[number]
            if local := _local_state(param, layout.entries_of(param), whole["state"]):
                state[number] = local
    return {**whole, "state": state, "param_groups": groups}


def _is_per_element(key: str, value: Any) -> bool:
    return torch.is_tensor(value) and key != "step"


def split_among(value: torch.Tensor, entries: list[Entry]) -> dict[str, torch.Tensor]:
    """Views of a tensor that is laid out like what the optimizer steps, by first name."""
    if _is_one_whole(entries):
        return {entries[0].name: value}
    sizes = [entry.local.numel() for entry in entries]
    parts = value.reshape(-1)[: sum(sizes)].split(sizes)
    return {e.name: part.view(e.local.shape) for e, part in zip(entries, parts, strict=True)}


def _is_one_whole(entries: list[Entry]) -> bool:
    """Only then may the state have shapes of its own, as Adafactor's has."""
    return len(entries) == 1 and entries[0].range is None


def _local_state(param: torch.Tensor, entries: list[Entry], whole: Any) -> dict[str, Any]:
    states = [whole.get(entry.name) for entry in entries]
    local = dict(next(filter(None, states), {}))
    for key, value in local.items():
        if _is_per_element(key, value) and not _is_one_whole(entries):
            # A parameter that has never had a gradient has no state, which is moments of zero.
            local[key] = torch.zeros_like(param, dtype=value.dtype, requires_grad=False)
            parts = split_among(local[key], entries).values()
            for entry, state, part in zip(entries, states, parts, strict=True):
                if state:
                    part.copy_(entry.local_part(state[key]))
        elif torch.is_tensor(value):
            local[key] = own_copy(value)
    return local
