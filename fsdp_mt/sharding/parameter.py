"""One sharded parameter: its master shard, its gathered copy and its gradient."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from fsdp_mt import devices
from fsdp_mt.distributed import collectives
from fsdp_mt.distributed.groups import Groups
from fsdp_mt.errors import NotGatheredError
from fsdp_mt.sharding.gradient import ShardedGradient
from fsdp_mt.torch_compat import own_parameters, tensor_without_data, version_of


@dataclass(frozen=True)
class Piece:
    """One of the model's own parameters, and every place where it is used, as (module, name)."""

    shape: torch.Size
    places: list[tuple[nn.Module, str]]


class _NotGathered(torch.Tensor):
    """Has a parameter's shape and type between passes, and refuses to be computed with."""

    def __new__(cls, like: torch.Tensor) -> "_NotGathered":
        return tensor_without_data(cls, like.shape, dtype=like.dtype, device=like.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotGatheredError(
            "A sharded parameter was used outside its FSDP unit's forward pass, where it has no "
            "data. Call the wrapped model itself and not its parts, or use summon_full_params()."
        )


class ShardedParameter:
    """This rank's slice of one or more parameters that were laid end to end.

    `master` is always that slice, in full precision, and `master.grad` is always its gradient, on
    the same device. The model computes on views of a separate, gathered copy.
    """

    def __init__(
        self,
        master: nn.Parameter,
        pieces: list[Piece],
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
        offload: bool,
    ) -> None:
        self.master = master
        self.pieces = pieces
        self.group, self.replicas = groups
        self.device = device
        self._sizes = [piece.shape.numel() for piece in pieces]
        self._padding = master.numel() * self.group.size() - sum(self._sizes)
        self.is_offloaded = offload
        self.gradient = ShardedGradient(master, len(pieces), self.replicas, device, offload)

        # Copies of an offloaded master in the compute type, and the version that they are of.
        self._narrow: torch.Tensor | None = None
        if offload and dtype != master.dtype:
            like = torch.empty(master.numel(), dtype=dtype, device="meta")
            self._narrow = devices.host_buffer(like, device)
        self._on_device: torch.Tensor | None = None
        self._copied: tuple[int, int] | None = None

        # For each piece, the range of its elements that this rank holds. It may be empty.
        start = self.group.rank() * master.numel()
        offsets = itertools.accumulate([0, *self._sizes])
        self.ranges = [
            slice(*(min(max(edge - offset, 0), size) for edge in (start, start + master.numel())))
            for offset, size in zip(offsets, self._sizes, strict=False)
        ]

        self._local_sizes = [part.stop - part.start for part in self.ranges]
        self._uses = [
            (module, vars(module), name, number)
            for number, piece in enumerate(pieces)
            for module, name in piece.places
        ]

        self._full = torch.empty(master.numel() * self.group.size(), device=device, dtype=dtype)
        # Through .data, so that gathering again doesn't count as a change of what autograd saved.
        self._views = self.split(self._full.data)
        self._placeholders = [_NotGathered(view) for view in self._views]
        self._full.untyped_storage().resize_(0)

    @property
    def gathered_bytes(self) -> int:
        """The size of the compute copy while it is gathered."""
        return self._full.nbytes

    def split(self, full: torch.Tensor) -> list[torch.Tensor]:
        """The pieces, as views of a gathered tensor."""
        parts = full.split([*self._sizes, self._padding])
        return [part.view(piece.shape) for part, piece in zip(parts, self.pieces, strict=False)]

    def split_shard(self, shard: Any) -> list[torch.Tensor]:
        """This rank's range of each piece, as flat views of a tensor like the master."""
        sizes = self._local_sizes
        return list(shard.detach().view(-1)[: sum(sizes)].split(sizes))

    @functools.cached_property
    def slices(self) -> list[nn.Parameter]:
        """The master, piece by piece. An optimizer of these can skip a piece that wasn't used."""
        trained = self.master.requires_grad
        return [nn.Parameter(part, trained) for part in self.split_shard(self.master)]

    def gather_copy(self, shard: torch.Tensor) -> torch.Tensor:
        """Gather a tensor that is sharded like the master into new memory, with its padding."""
        full = torch.empty_like(self._full, dtype=shard.dtype)
        own = devices.upload_into(collectives.own_part(full, self.group), shard.detach().view(-1))
        collectives.all_gather(full, own, self.group)
        return full

    def gather(self, version: int, keeps_shard: bool) -> None:
        """Fill the compute copy. It keeps its storage object, which autograd may have saved.

        Args:
            version: while it stays the same, the copies that earlier gathers have made can serve.
            keeps_shard: whether one of an offloaded master is left on the device.
        """
        storage = self._full.untyped_storage()
        if storage.nbytes() == 0:
            storage.resize_(self._full.nbytes)
        own = collectives.own_part(self._full, self.group)
        if not self.is_offloaded:
            own.copy_(self.master.detach().view(-1))
        elif self._on_device is not None and self.is_up_to_date(version):
            own.copy_(self._on_device)
        else:
            devices.upload_into(own, self._narrow_master(version))
            self._on_device = own.clone() if keeps_shard else None
        self._copied = version, version_of(self.master)
        collectives.all_gather(self._full, own, self.group)

    def is_up_to_date(self, version: int) -> bool:
        return self._copied == (version, version_of(self.master))

    def forget_copies(self) -> None:
        """For a change that neither kind of version shows."""
        self._copied = None

    def _narrow_master(self, version: int) -> torch.Tensor:
        """The offloaded master in the compute type. An upload that also casts would send fp32."""
        master = self.master.detach().view(-1)
        if self._narrow is None:
            return master
        return self._narrow if self.is_up_to_date(version) else self._narrow.copy_(master)

    def free(self) -> None:
        """Give the compute copy's memory back to the stream that gathers."""
        self._full.untyped_storage().resize_(0)

    def views(self) -> list[torch.Tensor]:
        """The pieces of the compute copy, as new tensors that can enter a new graph."""
        return [view.detach() for view in self._views]

    def bind(self, views: Sequence[torch.Tensor]) -> None:
        """Make the modules compute with these tensors. They shadow any registered parameter."""
        for _, attributes, name, number in self._uses:
            attributes[name] = views[number]

    def unbind(self) -> None:
        """Leave the modules their shard if it is theirs alone, or else a tensor without data."""
        for module, attributes, name, number in self._uses:
            if name in own_parameters(module):
                attributes.pop(name, None)
            else:
                attributes[name] = self._placeholders[number]

    def join(self, grads: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """The pieces' gradients end to end, padded for the reduce-scatter."""
        parts = [
            self._full.new_zeros(size)
            if grad is None
            else (grad.to_dense() if grad.is_sparse else grad).flatten()
            for grad, size in zip(grads, self._sizes, strict=True)
        ]
        if self._padding:
            parts.append(self._full.new_zeros(self._padding))
        return torch.cat(parts)

    def new_whole(self) -> torch.Tensor:
        """Room for a sum of what `join` makes, in the master's precision."""
        return torch.empty_like(self._full, dtype=self.master.dtype)
