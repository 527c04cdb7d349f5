"""The collectives of sharded training, on NCCL, on gloo, and in a process that is alone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

# torch 2.13 renamed these two, and warns about the old names.
_torch_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_CPU_BLOCK = 2**16  # elements that stay in the cache from one operation to the next


class SingleProcess:
    """The process group of a run without torch.distributed."""

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1


def own_part(full: torch.Tensor, group: Any) -> torch.Tensor:
    """This rank's part, (n), of `full`, (ranks * n)."""
    return full if group.size() == 1 else full.view(group.size(), -1)[group.rank()]


def all_gather(full: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Fill the rest of `full` with the other ranks' `own_part` of it."""
    if group.size() > 1:
        _all_gather(full, own, group=group)


def _all_gather(full: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    if full.is_cuda:
        _torch_all_gather(full, own, group=group)
    else:
        _exchange([own] * group.size(), full.view(group.size(), -1).unbind(), group)


def reduce_scatter(full: torch.Tensor, group: Any, dtype: torch.dtype) -> torch.Tensor:
    """This rank's part, (n) in `dtype`, of the sum of every rank's `full`, (ranks * n)."""
    if group.size() == 1:
        return full.to(dtype)
    size = full.numel() // group.size()
    if full.is_cuda:
        part = full.new_empty(size)
        _reduce_scatter(part, full, group=group)
        return part.to(dtype)

    outgoing = full.view(group.size(), size).unbind()
    parts = [own if n == group.rank() else torch.empty_like(own) for n, own in enumerate(outgoing)]
    _exchange(outgoing, parts, group)
    total = full.new_empty(size, dtype=dtype)
    for block, first, *others in zip(*(t.split(_CPU_BLOCK) for t in (total, *parts)), strict=True):
        block.copy_(first)
        for other in others:
            block.add_(other)
    return total


def _exchange(
    outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], group: Any
) -> None:
    """Swap a tensor with each other rank. gloo's collectives copy them twice more on the way."""
    others = [(group.rank() + step) % group.size() for step in range(1, group.size())]
    transfers = [group.recv([incoming[other]], other, 0) for other in others]
    transfers += [group.send([outgoing[other]], other, 0) for other in others]
    for transfer in transfers:
        transfer.wait()


def all_reduce(tensor: torch.Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    """Combine every rank's `tensor`, in place."""
    if group.size() > 1:
        dist.all_reduce(tensor, op=op, group=group)
    return tensor


def broadcast(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """Overwrite `tensor` with that of the group's first rank."""
    if group.size() > 1:
        dist.broadcast(tensor, group=group, group_src=0)
    return tensor


def broadcast_object(value: Any, group: Any) -> Any:
    """The `value` of the group's first rank."""
    values = [value]
    if group.size() > 1:
        dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]


def all_gather_objects(value: Any, group: Any) -> list[Any]:
    """Every rank's `value`, in rank order."""
    values = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group)
    return values
