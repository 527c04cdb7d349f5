"""An optimizer's state dict, whole and with parameter names where torch puts numbers.

The optimizer may step a plain model's parameters, the master shards, or their slices.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fsdp_mt.errors import CheckpointError
from fsdp_mt.sharding.layout import Entry, Layout


def name_state(layout: Layout, optimizer: Any) -> dict[str, Any]:
    """Gather the state. Every rank must call this, and only rank 0 gets what was sharded."""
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
                    slices[key].update(_split(value, entries))
                else:
                    for entry in entries:
                        state[entry.name][key] = value
        groups.append(saved | {"params": [e.name for e in layout.trained() if e in members]})
    for key in sorted(slices):
        for name, whole in layout.gather(slices[key]).items():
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


def _split(value: torch.Tensor, entries: list[Entry]) -> dict[str, torch.Tensor]:
    if entries[0].range is None:
        return {entries[0].name: value}
    sizes = [entry.local.numel() for entry in entries]
    parts = value.reshape(-1)[: sum(sizes)].split(sizes)
    return {entry.name: part for entry, part in zip(entries, parts, strict=True)}


def _local_state(param: torch.Tensor, entries: list[Entry], whole: Any) -> dict[str, Any]:
    states = [whole.get(entry.name) for entry in entries]
    local = dict(next(filter(None, states), {}))
    for key, value in local.items():
        if _is_per_element(key, value) and entries[0].range is not None:
            # A parameter that has never had a gradient has no state, which is moments of zero.
            parts = [
                entry.local_part(state[key]) if state else value.new_zeros(entry.local.shape)
                for entry, state in zip(entries, states, strict=True)
            ]
            joined = torch.cat([part.reshape(-1) for part in parts])
            local[key] = (
                F.pad(joined, (0, param.numel() - joined.numel())).view_as(param).to(param.device)
            )
        elif torch.is_tensor(value):
            local[key] = value.clone()
    return local
