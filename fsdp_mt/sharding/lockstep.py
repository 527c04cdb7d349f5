"""Inference in which the ranks call a sharded model's units unequally often, or not at all."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from fsdp_mt.distributed import collectives
from fsdp_mt.sharding.fully_sharded import FullyShardedDataParallel
from fsdp_mt.sharding.runtime import Unit
from fsdp_mt.sharding.tree import Tree

# How much stays gathered beside the root: less than a training step's activations tend to take.
HELD_BYTES = 256 * 2**20

_NONE = -1


@contextlib.contextmanager
def lockstep(model: nn.Module, holds_layers: bool = True) -> Iterator[None]:
    """Within this, each rank may run any part of the model any number of times, without gradients.

    All ranks must enter, and run no collective of their own inside. Before a unit is gathered, the
    ranks agree which one it is, and those that don't need it still send their shards. A rank that
    is done serves the others until they are too. A model that isn't sharded needs none of this.
    The root stays gathered, and so do some layers unless `holds_layers` is false.
    """
    if not isinstance(model, FullyShardedDataParallel):
        with torch.no_grad():
            yield
        return
    tree = model.unit_tree()
    with torch.no_grad(), tree.steady(), contextlib.ExitStack() as stack:
        for unit in _worth_holding(tree) if holds_layers else tree.units[:1]:
            stack.enter_context(unit.held())
        tree.await_turn = functools.partial(_serve_until, tree)
        try:
            yield
            _serve_until(tree, None)
        finally:
            tree.await_turn = None


def _worth_holding(tree: Tree[Unit]) -> Iterator[Unit]:
    """The last units come first: a decoder runs once for each token, and its encoder only once."""
    root, *others = tree.units
    yield root
    room = HELD_BYTES
    for unit in reversed(others):
        size = sum(shard.gathered_bytes for shard in unit.shards)
        if tree.keeps == "whole" or not unit.wrapper.reshard_after_forward:  # training holds it too
            yield unit
        elif size <= room:
            room -= size
            yield unit


def _serve_until(tree: Tree[Unit], wanted: Unit | None) -> None:
    """Help to gather other ranks' units, until it is this one's turn or no rank wants any.

    The last unit that any rank wants goes first. So a rank that is about to encode a new batch
    waits for those that still decode, and they share the gathers of the next batch.
    """
    group = tree.units[0].wrapper.process_group
    own = _NONE if wanted is None else tree.units.index(wanted)
    while group.size() > 1:
        vote = torch.tensor(own, device=tree.device)
        chosen = int(collectives.all_reduce(vote, group, dist.ReduceOp.MAX))
        if chosen == own:
            return
        tree.units[chosen].gather_for_others()
