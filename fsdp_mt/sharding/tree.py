"""What the FSDP units under one root share: their streams, and the ends of passes and updates."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, Literal, Protocol, TypeVar

import torch

from fsdp_mt import devices
from fsdp_mt.sharding.gradient import HostAddition
from fsdp_mt.sharding.parameter import ShardedParameter
from fsdp_mt.torch_compat import backward_pass, call_after_backward

# What stays on the device from one of an update's micro-batches to the next.
Keeps = Literal["none", "shards", "whole"]

_ADDITIONS_IN_FLIGHT = 2  # each holds a pinned buffer, and the host waits for the oldest


def in_backward() -> bool:
    return backward_pass() != -1


class Member(Protocol):
    """What a tree asks of each of its units."""

    shards: list[ShardedParameter]

    def gather(self) -> None: ...

    def finish_gradients(self) -> None: ...

    def end_backward(self) -> None: ...


UnitT = TypeVar("UnitT", bound=Member)


class Tree(Generic[UnitT]):
    """Orders its units' transfers, and tells them when a backward pass is over."""

    def __init__(self, device: torch.device, has_transfers: bool) -> None:
        self.device = device
        self.units: list[UnitT] = []
        self.keeps: Keeps = "none"
        self.gather_stream = devices.SideStream(device, has_transfers)
        self.reduce_stream = devices.SideStream(device, has_transfers)
        self.version = 0  # of the masters: copies that were made of another one are stale
        self.depth = 0  # forward passes in progress
        self.last_called: UnitT | None = None  # of those that backward will come to
        self.await_turn: Callable[[UnitT], None] | None = None  # set in `lockstep`
        self.is_accumulating = False  # whether another backward pass follows; set in `no_sync`
        self._is_steady = False
        self._retired: tuple[UnitT, torch.cuda.Event | None] | None = None
        self._additions: collections.deque[tuple[torch.cuda.Event, HostAddition]]
        self._additions = collections.deque()
        self._backward_is_open = False

    @property
    def shards(self) -> list[ShardedParameter]:
        return [shard for unit in self.units for shard in unit.shards]

    def expect_changes(self) -> None:
        """Nothing tells whether the masters have changed, so outside `steady` they may have."""
        if not self._is_steady:
            self.version += 1
            self.gather_stream.wait_for_compute()  # for the optimizer's step

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        """A promise that the masters don't change within this, so that copies of them can serve."""
        self.settle()
        self.expect_changes()
        before, self._is_steady = self._is_steady, True
        try:
            yield
        finally:
            self._is_steady = before

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Surrounds an update's micro-batches. Afterwards the masters have their gradients."""
        try:
            with self.steady():
                yield
            if any(shard.gradient.is_unfinished for shard in self.shards):
                self.finish_backward()  # as the last micro-batch has not
        except BaseException:
            self.settle()
            for shard in self.shards:
                shard.gradient.drop_sums()
            raise

    def gather_all(self) -> None:
        """With `whole`, the passes that follow then need no collective and no other stream."""
        for unit in self.units:
            unit.gather()

    def retire(self, unit: UnitT, prefetch: bool) -> None:
        """Free a unit's gathered copy, in the order of the streams, so that the host needn't wait.

        A gather that reuses the memory must wait for the unit's computation. So with prefetching,
        the copy stays until the next unit has been gathered beside that computation.
        """
        self.free_retired()
        self._retired = unit, self.gather_stream.mark_compute()
        if not (prefetch and self.depth):
            self.free_retired()

    def free_retired(self, only: UnitT | None = None) -> None:
        if self._retired is not None and only in (None, self._retired[0]):
            (unit, computed), self._retired = self._retired, None
            self.gather_stream.wait_for_compute(computed)
            for shard in unit.shards:
                shard.free()

    def reserve_gradients(self) -> None:
        """If backward made the host's buffers, they would pin the holes that it leaves."""
        for shard in self.shards:
            if shard.is_offloaded and shard.master.requires_grad:
                shard.gradient.host_buffer()

    def add_on_arrival(self, addition: HostAddition) -> None:
        """Have the host do this once the stream that reduces has got this far."""
        arrival = self.reduce_stream.mark()
        if arrival is None:
            addition()
        else:
            self._additions.append((arrival, addition))
            self._add_on_host(leaving=_ADDITIONS_IN_FLIGHT)

    def _add_on_host(self, leaving: int) -> None:
        while len(self._additions) > leaving:
            arrival, addition = self._additions.popleft()
            arrival.synchronize()
            addition()

    def open_backward(self) -> None:
        """Have `finish_backward` run when autograd is done. Any unit may be the first to ask."""
        if not self._backward_is_open:
            self._backward_is_open = True
            call_after_backward(self.finish_backward)

    def finish_backward(self) -> None:
        """Afterwards the gradients are ready for the optimizer, unless `is_accumulating`."""
        for unit in () if self.is_accumulating else self.units:
            unit.finish_gradients()
        self._close_backward()

    def settle(self) -> None:
        """Clean up after a backward pass that raised, since autograd then drops its callbacks."""
        if self._backward_is_open and not in_backward():
            self._additions.clear()
            self._close_backward()

    def _close_backward(self) -> None:
        self._backward_is_open = False
        for unit in self.units:
            unit.end_backward()
        self.reduce_stream.give_back()
        self._add_on_host(leaving=0)
        has_downloaded = self.keeps == "none" or not self.is_accumulating
        if has_downloaded and any(shard.is_offloaded for shard in self.shards):
            devices.synchronize(self.device)
