"""Hybrid sharding's process groups: the ranks that share a model, and those with the same shard."""

import os
import socket
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from fsdp_mt.distributed.collectives import SingleProcess
from fsdp_mt.errors import ShardingError
from fsdp_mt.torch_compat import timeout_of


class Groups(NamedTuple):
    shards: Any  # consecutive ranks, which together hold the model once
    replicas: Any  # from each of those groups, the rank that holds this one's shard


# All units use the same groups, as each NCCL group takes device memory.
_made: weakref.WeakKeyDictionary[Any, dict[int, Groups]] = weakref.WeakKeyDictionary()


def split_group(group: Any, size: int | None) -> Groups:
    """This rank's two groups, with the backend and timeout of `group`. All ranks must call it."""
    ranks = group.size()
    if size is None or size == ranks:
        return Groups(group, SingleProcess())
    if not isinstance(size, int) or size < 1 or ranks % size:
        raise ShardingError(
            f"shard_group_size is {size!r}, but it must divide the number of ranks, {ranks}."
        )
    if size == 1:
        return Groups(SingleProcess(), group)
    if ranks != dist.get_world_size():
        raise ShardingError(
            f"shard_group_size needs a process group of all {dist.get_world_size()} ranks, and "
            f"this one has {ranks}. Drop one of the two arguments."
        )
    known = _made.setdefault(group, {})
    if size not in known:
        known[size] = Groups(
            _own_group([list(range(n, n + size)) for n in range(0, ranks, size)], group),
            _own_group([list(range(n, ranks, size)) for n in range(size)], group),
        )
    return known[size]


def _own_group(partition: list[list[int]], like: Any) -> Any:
    timeout = timeout_of(like)
    return dist.new_subgroups_by_enumeration(partition, timeout, dist.get_backend(like))[0]


def stay_on_loopback() -> None:
    """For ranks that all start on this machine. Or else gloo would listen on its public address."""
    loopbacks = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if loopbacks:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopbacks[0])
