"""Translates between a model's shards and whole tensors under the unsharded model's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import Slice, flat_part
from fsdp_mt.sharding.parameter import ShardedParameter
from fsdp_mt.torch_compat import transient_buffer_names

_WRAPPER_PARTS = {"_fsdp_wrapped_module", "_fpw_module"}


def clean_name(path: str) -> str:
    """A module's or parameter's name as it would be without FSDP."""
    return ".".join(part for part in path.split(".") if part and part not in _WRAPPER_PARTS)


@dataclass(eq=False)
class Entry:
    """One parameter of the unsharded model. It has several names if it is tied."""

    shape: torch.Size
    local: nn.Parameter  # this rank's flat slice, or the parameter itself if it isn't sharded
    range: slice | None = None  # of that slice, in the flattened whole
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    def local_part(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.range is None else flat_part(whole, self.range.start, self.local.shape)


class Layout:
    """Where each named parameter of a model lives, whether the model is sharded or not."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.shards: list[ShardedParameter] = [
            shard for module in model.modules() for shard in vars(module).get("_shards", ())
        ]
        self.entries: dict[str, Entry] = {}  # under each name, in the unsharded model's order
        self._entries_of: dict[torch.Tensor, list[Entry]] = {}

        in_module: dict[nn.Module, dict[str, Entry]] = {}
        for shard in self.shards:
            self._entries_of[shard.master] = []
            for piece, local, part in zip(shard.pieces, shard.slices, shard.ranges, strict=True):
                entry = Entry(piece.shape, local, part)
                self._entries_of[shard.master].append(entry)
                self._entries_of[local] = [entry]
                for module, name in piece.places:
                    in_module.setdefault(module, {})[name] = entry
        masters = {shard.master for shard in self.shards}
        for path, module in model.named_modules(remove_duplicate=False):
            entries = in_module.get(module, {})
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
                if param not in masters:
                    (entries[name],) = self._entries_of.setdefault(
                        param, [Entry(param.shape, param)]
                    )
            for name, entry in entries.items():
                entry.names.append(clean_name(f"{path}.{name}"))
                self.entries[entry.names[-1]] = entry

    def trained(self) -> list[Entry]:
        """The parameters that aren't frozen, in the order of a plain run's optimizer."""
        return [
            entry for entry in dict.fromkeys(self.entries.values()) if entry.local.requires_grad
        ]

    def entries_of(self, param: torch.Tensor) -> list[Entry]:
        """What a master shard, a slice or a plain parameter holds. Nothing, if it is foreign."""
        return self._entries_of.get(param, [])

    def add_copy(self, copy: torch.Tensor, params: Sequence[torch.Tensor]) -> None:
        """Make known a tensor that an optimizer steps in place of these, laid end to end."""
        self._entries_of[copy] = [entry for param in params for entry in self.entries_of(param)]

    def collect(self, local: Mapping[str, torch.Tensor], gather: bool) -> Mapping[str, Any]:
        """`gather`, or else a `Slice` for each sharded tensor, with nothing sent."""
        if gather:
            return self.gather(local)
        entries = ((self.entries[name], tensor) for name, tensor in local.items())
        return {e.name: t if e.range is None else Slice(e.shape, t) for e, t in entries}

    def gather(self, local: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Whole tensors from each rank's slices, which are keyed by first name and may be few.

        Every rank must call this, and only rank 0 gets what was sharded, on the host. The device
        holds one unit's worth at a time.
        """
        whole = {name: tensor for name, tensor in local.items() if self.entries[name].range is None}
        for shard in self.shards:
            names = [entry.name for entry in self.entries_of(shard.master)]
            if shard.replicas.rank() > 0 or not any(name in local for name in names):
                continue
            joined = torch.zeros_like(shard.master, requires_grad=False)
            for name, part in zip(names, shard.split_shard(joined), strict=True):
                if name in local:
                    part.copy_(local[name])
            for name, tensor in zip(names, shard.split(shard.gather_copy(joined)), strict=True):
                if name in local and shard.group.rank() == 0:
                    whole[name] = tensor.to("cpu", copy=True)
        return whole

    def local_state(self) -> dict[str, torch.Tensor]:
        """This rank's slices, by first name, and the buffers that belong in a state dict."""
        return {entry.name: entry.local.detach() for entry in self.entries.values()} | {
            clean_name(f"{path}.{name}"): buffer
            for path, module in self._model.named_modules(remove_duplicate=False)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if name not in transient_buffer_names(module)
        }

    def state_dict(
        self, local: Mapping[str, torch.Tensor] | None = None, gather: bool = True
    ) -> dict[str, Any]:
        """The unsharded model's state dict, from the model or from a likeness of `local_state`."""
        local = local or self.local_state()
        whole = self.collect({name: local[name] for name in local if name in self.entries}, gather)
        state = {name: whole[e.name] for name, e in self.entries.items() if e.name in whole}
        for name, buffer in local.items():
            if name not in self.entries:
                dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
                state[name] = buffer.to("cpu", dtype, copy=True)
        return state

    def load_state_dict(
        self, state: Mapping[str, torch.Tensor], local: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """The reverse of `state_dict`. Each rank reads only its own slices, and nothing is sent."""
        local = local or self.local_state()
        if problems := misfits(state, self.shapes()):
            raise CheckpointError(f"The weights don't fit the model: {' '.join(problems)}")
        for name, tensor in local.items():
            entry = self.entries.get(name)
            tensor.copy_(entry.local_part(state[name]) if entry else state[name])

    def shapes(self) -> dict[str, torch.Size]:
        """Those of the unsharded model's state dict."""
        shapes = {name: tensor.shape for name, tensor in self.local_state().items()}
        return shapes | {name: entry.shape for name, entry in self.entries.items()}


def misfits(state: Mapping[str, torch.Tensor], shapes: Mapping[str, torch.Size]) -> list[str]:
    """A sentence for each way in which weights don't fit a model, with the first few names."""
    kinds = [
        [f"{name} is missing" for name in shapes if name not in state],
        [f"{name} is not in the model" for name in state if name not in shapes],
        [
            f"{name} has shape {tuple(state[name].shape)}, but the model's has {tuple(shape)}"
            for name, shape in shapes.items()
            if name in state and state[name].shape != shape
        ],
    ]
    return [
        "; ".join(kind[:3]) + (f"; and {len(kind) - 3} more." if len(kind) > 3 else ".")
        for kind in kinds
        if kind
    ]
