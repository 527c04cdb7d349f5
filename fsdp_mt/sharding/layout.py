"""Translates between a model's shards and whole tensors under the unsharded model's names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fsdp_mt.errors import CheckpointError
from fsdp_mt.sharding.parameter import ShardedParameter

_WRAPPER_PARTS = {"_fsdp_wrapped_module", "_fpw_module"}


def clean_name(path: str) -> str:
    """A module's or parameter's name as it would be without FSDP."""
    return ".".join(part for part in path.split(".") if part and part not in _WRAPPER_PARTS)


@dataclass
class _Entry:
    """One parameter of the unsharded model. It has several names if it is tied."""

    shape: torch.Size
    holder: nn.Parameter  # what the optimizer sees
    offset: int  # in the holder's gathered tensor
    names: list[str] = field(default_factory=list)


class Layout:
    """Where each named parameter of a model lives, whether the model is sharded or not.

    The methods that return whole tensors are collectives. Of a sharded model only rank 0 keeps
    them, on the host, and the device holds one unit's worth at a time.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shards: dict[nn.Parameter, ShardedParameter] = {
            shard.master: shard
            for module in model.modules()
            for shard in vars(module).get("_shards", ())
        }
        self._held: dict[nn.Parameter, list[_Entry]] = {}
        self._entries: dict[str, _Entry] = {}  # in the order of the unsharded model

        in_module: dict[nn.Module, dict[str, _Entry]] = {}
        for master, shard in self._shards.items():
            offset = 0
            for piece in shard.pieces:
                entry = _Entry(piece.shape, master, offset)
                offset += piece.shape.numel()
                self._held.setdefault(master, []).append(entry)
                for module, name in piece.places:
                    in_module.setdefault(module, {})[name] = entry
        for path, module in model.named_modules(remove_duplicate=False):
            entries = in_module.get(module, {})
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
                if param not in self._shards:
                    entries[name] = self._held.setdefault(param, [_Entry(param.shape, param, 0)])[0]
            for name, entry in entries.items():
                entry.names.append(clean_name(f"{path}.{name}"))
                self._entries[entry.names[-1]] = entry

    def shapes(self) -> dict[str, torch.Size]:
        """Every parameter's shape, under each of its names."""
        return {name: entry.shape for name, entry in self._entries.items()}

    def trained_names(self) -> list[str]:
        """The first name of each trained parameter, in the order of a plain run's optimizer."""
        return [
            name
            for name, entry in self._entries.items()
            if entry.holder.requires_grad and name == entry.names[0]
        ]

    def holds(self, param: torch.Tensor) -> bool:
        """Whether this is one of the model's parameters, and not an optimizer's copy."""
        return param in self._held

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that belong in a state dict."""
        return {
            clean_name(f"{path}.{name}"): buffer
            for path, module in self._model.named_modules(remove_duplicate=False)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if name not in module._non_persistent_buffers_set
        }

    def gather(self, local: Callable[[Any], Any] = lambda param: param) -> dict[str, torch.Tensor]:
        """A whole state dict. `local` maps each parameter and buffer to what is taken for it."""
        whole = {
            name: tensor
            for param in self._held
            for entry, tensor in self._whole(param, local(param))
            for name in entry.names
        }
        state = {name: whole[name] for name in self._entries if name in whole}
        for name, buffer in self.buffers().items():
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            state[name] = local(buffer).to("cpu", dtype, copy=True)
        return state

    @torch.no_grad()
    def load(
        self, state: Mapping[str, torch.Tensor], local: Callable[[Any], Any] = lambda param: param
    ) -> None:
        """The reverse of `gather`. Each rank reads only its own slices, and nothing is sent."""
        buffers = self.buffers()
        self.check(state)
        for param in self._held:
            self._fill(param, local(param), lambda entry: state[entry.names[0]])
        for name, buffer in buffers.items():
            local(buffer).copy_(state[name])

    def check(self, state: Mapping[str, torch.Tensor]) -> None:
        """Refuse a state dict that is not for this model, with the list of what differs."""
        expected = self.shapes() | {name: buffer.shape for name, buffer in self.buffers().items()}
        problems = [f"{name} is missing" for name in expected if name not in state]
        problems += [f"{name} is not in the model" for name in state if name not in expected]
        problems += [
            f"{name} has shape {tuple(state[name].shape)}, but the model's has {tuple(shape)}"
            for name, shape in expected.items()
            if name in state and state[name].shape != shape
        ]
        if problems:
            more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise CheckpointError(f"The weights don't fit the model: {'; '.join(problems[:4])}{more}.")

    def name_optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """The optimizer's state dict, whole, with parameter names where torch puts numbers."""
        local = optimizer.state_dict()
        state: dict[str, dict[str, Any]] = {}
        groups = []
        for group, saved in zip(optimizer.param_groups, local["param_groups"], strict=True):
            for param, number in zip(group["params"], saved["params"], strict=True):
                for key, value in local["state"].get(number, {}).items():
                    if torch.is_tensor(value) and value.shape == param.shape:
                        values = list(self._whole(param, value))
                    else:
                        values = [(entry, value) for entry in self._held[param]]
                    for entry, whole in values:
                        state.setdefault(entry.names[0], {})[key] = whole
            members = set(group["params"])
            names = [name for name in self.trained_names() if self._entries[name].holder in members]
            groups.append(saved | {"params": names})
        return local | {"state": state, "param_groups": groups}

    def shard_optimizer_state(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse of `name_optimizer_state`, for an optimizer of the model's parameters."""
        saved = [name for group in whole["param_groups"] for name in group["params"]]
        if differing := sorted(set(saved) ^ set(self.trained_names())):
            raise CheckpointError(
                f"The optimizer's state is for other trained parameters: {len(differing)} differ, "
                f"such as {differing[0]}."
            )
        state: dict[int, dict[str, Any]] = {}
        groups: list[dict[str, Any]] = []
        for group in whole["param_groups"]:
            members = {self._entries[name].holder for name in group["params"]}
            params = [param for param in self._model.parameters() if param in members]
            first = sum(len(earlier["params"]) for earlier in groups)
            for number, param in enumerate(params, first):
                if local := self._local_state(param, whole["state"]):
                    state[number] = local
            groups.append(group | {"params": list(range(first, first + len(params)))})
        return {**whole, "state": state, "param_groups": groups}

    def _local_state(self, param: nn.Parameter, whole: Mapping[str, Any]) -> dict[str, Any]:
        # A parameter that has never had a gradient has no state, which equals moments of zero.
        known = [entry for entry in self._held[param] if whole.get(entry.names[0])]
        if not known:
            return {}
        local = dict(whole[known[0].names[0]])
        for key, value in local.items():
            if torch.is_tensor(value) and (param not in self._shards or key == "step"):
                local[key] = value.clone()
            elif torch.is_tensor(value):
                local[key] = torch.zeros_like(param, dtype=value.dtype)
                self._fill(param, local[key], lambda e, key=key: whole.get(e.names[0], {}).get(key))
        return local

    def _whole(self, param: nn.Parameter, local: torch.Tensor) -> Iterator[tuple[_Entry, Any]]:
        shard = self._shards.get(param)
        if shard is None:
            yield self._held[param][0], local.detach()
            return
        full = shard.gather_copy(local)
        if shard.group.rank() == 0:
            for entry, tensor in zip(self._held[param], shard.split(full), strict=True):
                yield entry, tensor.to("cpu", copy=True)

    def _fill(self, param: nn.Parameter, local: torch.Tensor, source: Callable[..., Any]) -> None:
        shard = self._shards.get(param)
        start = shard.group.rank() * local.numel() if shard else 0
        for entry in self._held[param]:
            low = max(entry.offset, start)
            high = min(entry.offset + entry.shape.numel(), start + local.numel())
            if low < high and (whole := source(entry)) is not None:
                part = whole.reshape(-1)[low - entry.offset : high - entry.offset]
                local.view(-1)[low - start : high - start] = part
