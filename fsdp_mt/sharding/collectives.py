"""The collectives of sharded training, on NCCL, on gloo, and in a process that is alone."""

from typing import Any

import torch
import torch.distributed as dist

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class SingleProcess:
    """The process group of a run without torch.distributed."""

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1


def all_gather(full: torch.Tensor, shard: torch.Tensor, group: Any) -> None:
    """Fill `full`, (ranks * n), with every rank's `shard`, (n), which may have another dtype."""
    own = full.view(group.size(), -1)[group.rank()]
    own.copy_(shard, non_blocking=full.is_cuda)
    if group.size() > 1:
        _all_gather(full, own, group=group)


def reduce_scatter(full: torch.Tensor, group: Any, dtype: torch.dtype) -> torch.Tensor:
    """This rank's part, (n) in `dtype`, of the sum of every rank's `full`, (ranks * n)."""
    if group.size() == 1:
        return full.to(dtype)
    if dist.get_backend(group) == dist.Backend.GLOO:
        # gloo's reduce-scatter is an all-reduce of everything, and up to three times slower.
        parts = torch.empty_like(full)
        dist.all_to_all_single(parts, full, group=group)
        return parts.view(group.size(), -1).sum(dim=0, dtype=dtype)
    part = full.new_empty(full.numel() // group.size())
    _reduce_scatter(part, full, group=group)
    return part.to(dtype)


def all_reduce(tensor: torch.Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    """Combine every rank's `tensor`, in place."""
    if group.size() > 1:
        dist.all_reduce(tensor, op=op, group=group)
    return tensor


def all_gather_objects(value: Any, group: Any) -> list[Any]:
    """Every rank's `value`, in rank order."""
    values = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group)
    return values
