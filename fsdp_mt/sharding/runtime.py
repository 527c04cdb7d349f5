"""When a unit gathers, frees and reduces: the forward pass, the backward pass and replays."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable
from torch.autograd.function import once_differentiable

from fsdp_mt import devices
from fsdp_mt.sharding import collectives
from fsdp_mt.sharding.parameter import ShardedParameter
from fsdp_mt.sharding.states import Event, transition
from fsdp_mt.snapshot import tensors_in

if TYPE_CHECKING:
    from fsdp_mt.sharding.wrapper import FullyShardedDataParallel

trace = logging.getLogger("fsdp_mt.trace")

_Views = list[Sequence[torch.Tensor]]  # for each sharded parameter, its pieces


_backward_pass = torch._C._current_graph_task_id  # its number, or -1 outside of one


def _in_backward() -> bool:
    return _backward_pass() != -1


class Tree:
    """What the units under one root share: two streams, and the end of the backward pass."""

    def __init__(self, device: torch.device, has_transfers: bool) -> None:
        self.device = device
        self.units: list[Unit] = []
        self.gather_stream = devices.SideStream(device, has_transfers)
        self.reduce_stream = devices.SideStream(device, has_transfers)
        self._retired: tuple[Unit, torch.cuda.Event | None] | None = None
        self.depth = 0  # forward passes in progress
        self.last_called: Unit | None = None  # of those that backward will come to
        self.await_turn: Callable[[Unit], None] | None = None  # set in `lockstep`
        self.defers_average = False  # over the replicas; set in `no_sync`
        self._backward_is_open = False

    def retire(self, unit: "Unit") -> None:
        """Free a unit's gathered copy, in the order of the streams, so that the host needn't wait.

        A gather that reuses the memory must wait for the unit's computation. So with prefetching,
        the copy stays until the next unit has been gathered beside that computation.
        """
        self.free_retired()
        self._retired = unit, self.gather_stream.mark_compute()
        if not (unit.wrapper.prefetch and self.depth):
            self.free_retired()

    def free_retired(self, only: "Unit | None" = None) -> None:
        if self._retired is not None and only in (None, self._retired[0]):
            (unit, computed), self._retired = self._retired, None
            self.gather_stream.wait_for_compute(computed)
            for shard in unit.wrapper._shards:
                shard.free()

    def reserve_gradients(self) -> None:
        """If backward made the host's buffers, they would pin the holes that it leaves."""
        for unit in self.units:
            for shard in unit.wrapper._shards if unit.wrapper.move_grads_to_cpu else ():
                if shard.master.requires_grad:
                    shard.host_grad()

    def open_backward(self) -> None:
        """Have `finish_backward` run when autograd is done. Any unit may be the first to ask."""
        if not self._backward_is_open:
            self._backward_is_open = True
            Variable._execution_engine.queue_callback(self.finish_backward)

    def finish_backward(self) -> None:
        """Afterwards the gradients are ready for the optimizer, unless `defers_average`."""
        for unit in () if self.defers_average else self.units:
            unit.average_leftovers()
        self._close_backward()

    def settle(self) -> None:
        """Clean up after a backward pass that raised, since autograd then drops its callbacks."""
        if self._backward_is_open and not _in_backward():
            self._close_backward()

    def _close_backward(self) -> None:
        self._backward_is_open = False
        for unit in self.units:
            unit.end_backward()
        self.reduce_stream.give_back()
        if any(unit.wrapper.move_grads_to_cpu for unit in self.units):
            devices.synchronize(self.device)


class Unit:
    """Drives the parameters of one FSDP wrapper through the states of training."""

    def __init__(self, wrapper: "FullyShardedDataParallel", name: str, tree: Tree) -> None:
        self.wrapper = wrapper
        self.name = name
        self.tree = tree
        self._module = wrapper.module.module
        self._rank = wrapper._all_ranks.rank()
        self._is_gathered = False
        self._arrival: torch.cuda.Event | None = None  # of the last gather
        self._is_bound = False
        self._is_held = False
        self._calls_in_backward: dict[object, int] = {}  # each with the pass that has entered it
        tree.units.append(self)

    @property
    def _stays_gathered(self) -> bool:
        """The root's weights outlive its forward pass, so that a criterion can use them."""
        return bool(self.wrapper._is_root and self.wrapper.disable_reshard_on_root)

    def move(self, event: Event) -> None:
        before = self.wrapper.training_state
        after, note = transition(self.name, before, event)
        vars(self.wrapper)["training_state"] = after  # a module's own __setattr__ is slow
        self._trace(note)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _in_backward():
            # A checkpoint outside the wrapper is recomputing. Backward will need the parameters
            # next, so they stay gathered.
            self.move(Event.REPLAY)
            self.tree.open_backward()
            self._gather(anew=False)
            return self._call(args, kwargs)

        if self._is_held:
            return self._call(args, kwargs)
        if self.tree.await_turn:
            self.tree.await_turn(self)

        self.tree.settle()
        self.move(Event.START_FORWARD)
        if self.tree.depth == 0:
            self.tree.gather_stream.wait_for_compute()  # for the optimizer's step
            self.tree.last_called = None
            if torch.is_grad_enabled():
                self.tree.reserve_gradients()
        self.tree.depth += 1
        try:
            self._gather()  # always, as nothing tells whether the masters have changed
            return self._call(args, kwargs)
        finally:
            self.tree.depth -= 1
            keep_for_backward = torch.is_grad_enabled() and not self.wrapper.reshard_after_forward
            if not (self._stays_gathered or keep_for_backward):
                self.release()
            if self.tree.depth == 0:
                self.tree.free_retired()
            self.move(Event.END_FORWARD)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self._module
        if not torch.is_grad_enabled():
            if not self._is_bound:  # or else a criterion may yet want an earlier call's gradients
                self._bind([shard.views() for shard in self.wrapper._shards])
            return module(*args, **kwargs)

        call = object()
        views = self._differentiable_views(call)
        self._bind(views)
        inputs = [x for x in tensors_in(*args, *kwargs.values()) if x.grad_fn is not None]
        older = {tensor.grad_fn for tensor in _with_bases(inputs)}
        if inputs and not any(shard.master.requires_grad for shard in self.wrapper._shards):
            inputs[0].register_hook(lambda grad: self._end_call(call))

        output = module(*args, **kwargs)

        # Backward can enter through any new tensor, also one that was put into a cache argument.
        start = functools.partial(self._start_backward, call, views, self.tree.last_called)
        for tensor in _with_bases(tensors_in(output, *args, *kwargs.values())):
            if tensor.grad_fn is not None and tensor.grad_fn not in older:
                tensor.register_hook(start)
                self.tree.last_called = self
        return output

    def _differentiable_views(self, call: object) -> _Views:
        trained = [shard for shard in self.wrapper._shards if shard.master.requires_grad]
        masters = [shard.master for shard in trained]
        outputs = _Unshard.apply(self, call, trained, *masters) if trained else ()
        views = dict(zip(trained, _by_shard(outputs, trained), strict=True))
        return [views[shard] if shard in views else shard.views() for shard in self.wrapper._shards]

    def _start_backward(
        self, call: object, views: _Views, upcoming: "Unit | None", grad: torch.Tensor
    ) -> None:
        if call in self._calls_in_backward:
            return
        self.move(Event.START_BACKWARD)
        self.tree.open_backward()
        self._calls_in_backward[call] = _backward_pass()
        self._gather(anew=False)
        self._bind(views)  # for a checkpoint inside the wrapper
        # Or else its gather would queue behind this unit's reduce-scatter, which waits for compute.
        if upcoming and upcoming.wrapper.prefetch and not upcoming._is_gathered:
            upcoming._start_gather()

    def reduce(
        self, call: object, shards: list[ShardedParameter], grads: Sequence[torch.Tensor | None]
    ) -> None:
        """Average one call's gradients over the ranks, and add them to the shards'."""
        self.move(Event.REDUCE)
        self.tree.open_backward()
        self._end_call(call)
        wrapper = self.wrapper
        for shard, pieces in zip(shards, _by_shard(grads, shards), strict=True):
            full = shard.join(pieces)
            self._trace("reduce-scatter of %d elements", full.numel())
            with self.tree.reduce_stream.borrowing(full):
                if wrapper.fp32_reduce_scatter:
                    full = full.float()
                divisor = wrapper.gradient_postdivide_factor
                if full.dtype == torch.float16:  # whose sum could overflow
                    full.div_(wrapper.gradient_predivide_factor)
                else:
                    divisor *= wrapper.gradient_predivide_factor
                group = wrapper.process_group_reduce_scatter
                grad = collectives.reduce_scatter(full, group, shard.master.dtype)
                self._accumulate(shard, grad if divisor == 1 else grad.div_(divisor))

    def average_leftovers(self) -> None:
        """Average over the replicas the gradients that only passes under `no_sync` have reached."""
        for shard in self.wrapper._shards:
            if shard.awaits_average and shard.master.grad is not None:
                nothing = torch.zeros_like(shard.master, device=shard.device)
                with self.tree.reduce_stream.borrowing(nothing):
                    self._accumulate(shard, nothing)

    def _accumulate(self, shard: ShardedParameter, grad: torch.Tensor) -> None:
        average = shard.replicas.size() > 1 and not self.tree.defers_average
        if average:
            self._trace("all-reduce of %d elements", grad.numel())
        shard.accumulate(grad, self.wrapper.move_grads_to_cpu, average)

    def _end_call(self, call: object) -> None:
        if self._calls_in_backward.get(call, _backward_pass()) != _backward_pass():
            return  # the inner pass of a reentrant checkpoint, after which the call goes on
        self._calls_in_backward.pop(call, None)
        if not self._calls_in_backward and not self._stays_gathered:
            self.release()

    def end_backward(self) -> None:
        self.move(Event.END_BACKWARD)
        self._calls_in_backward.clear()
        self.release()

    def release(self) -> None:
        """Take the gathered parameters from the modules, and free all but the root's."""
        self._is_bound = False
        for shard in self.wrapper._shards:
            shard.unbind()
        if self._is_gathered and not self._stays_gathered:
            self._is_gathered = False
            self.tree.retire(self)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Leave the parameters with the modules, for passes without gradients."""
        self._gather()
        self._bind([shard.views() for shard in self.wrapper._shards])
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self.release()

    def gather_for_others(self) -> None:
        """Take part in a gather that only other ranks need."""
        is_in_use = self._is_gathered
        self._gather()
        if not is_in_use:
            self.release()

    def _gather(self, anew: bool = True) -> None:
        if anew or not self._is_gathered:
            self._start_gather()
        self.tree.gather_stream.hold_compute(self._arrival)

    def _start_gather(self) -> None:
        self.tree.free_retired(only=self)
        with self.tree.gather_stream.active():
            for shard in self.wrapper._shards:
                self._trace("all-gather of %d elements a rank", shard.master.numel())
                shard.gather()
        self._arrival = self.tree.gather_stream.mark()
        self._is_gathered = True

    def _bind(self, views: _Views) -> None:
        for shard, pieces in zip(self.wrapper._shards, views, strict=True):
            shard.bind(pieces)
        self._is_bound = True

    def _trace(self, message: str, *values: Any) -> None:
        trace.debug("rank %d | %s | " + message, self._rank, self.name, *values)


def _by_shard(pieces: Sequence[Any], shards: list[ShardedParameter]) -> list[Sequence[Any]]:
    ends = itertools.accumulate([len(shard.pieces) for shard in shards], initial=0)
    return [pieces[start:end] for start, end in itertools.pairwise(ends)]


def _with_bases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A view that is changed in place loses its hooks, but its base keeps them."""
    return tensors + [tensor._base for tensor in tensors if tensor._base is not None]


class _Unshard(torch.autograd.Function):
    """Leads from the master shards to the gathered parameters, and back by reduce-scatter.

    It is the first node of a unit's call, so autograd runs it last. Each call has its own, which is
    why repeated and skipped calls need no bookkeeping, and no hooks pile up.
    """

    @staticmethod
    def forward(
        ctx: Any, unit: Unit, call: object, shards: list[ShardedParameter], *masters: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.unit, ctx.call, ctx.shards = unit, call, shards
        ctx.set_materialize_grads(False)
        return tuple([view for shard in shards for view in shard.views()])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        ctx.unit.reduce(ctx.call, ctx.shards, grads)
        return (None,) * (3 + len(ctx.shards))
