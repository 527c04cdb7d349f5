"""One sharded parameter: its master shard, its gathered copy and its gradient."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from fsdp_mt import devices
from fsdp_mt.errors import ShardingError
from fsdp_mt.sharding import collectives
from fsdp_mt.sharding.groups import Groups


@dataclass(frozen=True)
class Piece:
    """One of the model's own parameters, and every place where it is used, as (module, name)."""

    shape: torch.Size
    places: list[tuple[nn.Module, str]]


class _NotGathered(torch.Tensor):
    """Has a parameter's shape and type between passes, and refuses to be computed with."""

    def __new__(cls, like: torch.Tensor) -> "_NotGathered":
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(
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
    ) -> None:
        self.master = master
        self.pieces = pieces
        self.group, self.replicas = groups
        self.device = device
        self._sizes = [piece.shape.numel() for piece in pieces]
        self._padding = master.numel() * self.group.size() - sum(self._sizes)
        self._host_grad: torch.Tensor | None = None
        # Which pieces have had a gradient on this rank since `master.grad` was last cleared.
        self.used = [False] * len(pieces)
        self.awaits_average = False  # whether the replicas' `master.grad` may differ

        # For each piece, the range of its elements that this rank holds. It may be empty.
        start = self.group.rank() * master.numel()
        offsets = itertools.accumulate([0, *self._sizes])
        self.ranges = [
            slice(*(min(max(edge - offset, 0), size) for edge in (start, start + master.numel())))
            for offset, size in zip(offsets, self._sizes, strict=False)
        ]

        self._local_sizes = [part.stop - part.start for part in self.ranges]
        self._uses = [
            (vars(module), name, number)
            for number, piece in enumerate(pieces)
            for module, name in piece.places
        ]

        self._full = torch.empty(master.numel() * self.group.size(), device=device, dtype=dtype)
        # Through .data, so that gathering again doesn't count as a change of what autograd saved.
        self._views = self.split(self._full.data)
        self._placeholders = [_NotGathered(view) for view in self._views]
        self._full.untyped_storage().resize_(0)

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
        collectives.all_gather(full, shard.detach().view(-1), self.group)
        return full

    def gather(self) -> None:
        """Fill the compute copy. It keeps its storage object, which autograd may have saved."""
        storage = self._full.untyped_storage()
        if storage.nbytes() == 0:
            storage.resize_(self._full.nbytes)
        collectives.all_gather(self._full, self.master.detach().view(-1), self.group)

    def free(self) -> None:
        """Give the compute copy's memory back to the stream that gathers."""
        self._full.untyped_storage().resize_(0)

    def views(self) -> list[torch.Tensor]:
        """The pieces of the compute copy, as new tensors that can enter a new graph."""
        return [view.detach() for view in self._views]

    def bind(self, views: Sequence[torch.Tensor]) -> None:
        """Make the modules compute with these tensors. They shadow any registered parameter."""
        for attributes, name, number in self._uses:
            attributes[name] = views[number]

    def unbind(self) -> None:
        """Leave the modules their shard if it is theirs alone, or else a tensor without data."""
        for attributes, name, number in self._uses:
            if name in attributes["_parameters"]:
                attributes.pop(name, None)
            else:
                attributes[name] = self._placeholders[number]

    def join(self, grads: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """The pieces' gradients end to end, padded for the reduce-scatter."""
        if self.master.grad is None:
            self.used = [False] * len(self.pieces)
        self.used = [used or grad is not None for used, grad in zip(self.used, grads, strict=True)]
        parts = [
            self._full.new_zeros(size)
            if grad is None
            else (grad.to_dense() if grad.is_sparse else grad).flatten()
            for grad, size in zip(grads, self._sizes, strict=True)
        ]
        if self._padding:
            parts.append(self._full.new_zeros(self._padding))
        return torch.cat(parts)

    def accumulate(self, grad: torch.Tensor, offload: bool, average: bool) -> None:
        """Add a reduced gradient shard, which is on the compute device, to `master.grad`.

        Args:
            average: whether to average the sum over the replicas. That leaves alone what they
                have averaged before, so it can wait for the last of many backward passes.
        """
        grad = grad.view_as(self.master)
        if (so_far := self.master.grad) is not None:
            # Adding on the device keeps all of this in stream order, so the host never waits.
            grad = grad.add_(devices.upload(so_far, self.device)) if offload else so_far.add_(grad)
        if average:
            collectives.all_reduce(grad, self.replicas).div_(self.replicas.size())
        self.awaits_average = self.replicas.size() > 1 and not average
        self.master.grad = devices.download(grad, self.host_grad()) if offload else grad

    def host_grad(self) -> torch.Tensor:
        """The lasting buffer for an offloaded gradient."""
        if self._host_grad is None:
            self._host_grad = devices.host_buffer(self.master, self.device)
        return self._host_grad
