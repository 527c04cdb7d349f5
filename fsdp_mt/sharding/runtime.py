"""When a unit gathers, frees and reduces: the forward pass, the backward pass and replays."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import TrainingState
from torch import nn
from torch.autograd.function import once_differentiable

from fsdp_mt.distributed import collectives
from fsdp_mt.sharding.parameter import ShardedParameter
from fsdp_mt.sharding.states import Event, transition
from fsdp_mt.sharding.tree import Tree, in_backward
from fsdp_mt.snapshot import tensors_in
from fsdp_mt.torch_compat import backward_pass, base_of

trace = logging.getLogger("fsdp_mt.trace")

_Views = list[Sequence[torch.Tensor]]  # for each sharded parameter, its pieces


class Wrapper(Protocol):
    """What a unit reads from its FSDP wrapper on each use, since a program may change it."""

    training_state: TrainingState  # which the unit also sets
    _is_root: bool | None
    prefetch: bool
    reshard_after_forward: bool
    disable_reshard_on_root: bool
    fp32_reduce_scatter: bool
    gradient_predivide_factor: float
    gradient_postdivide_factor: float
    process_group: dist.ProcessGroup | collectives.SingleProcess
    process_group_reduce_scatter: dist.ProcessGroup | collectives.SingleProcess


class Unit:
    """Drives the parameters of one FSDP wrapper through the states of training."""

    def __init__(
        self,
        wrapper: Wrapper,
        module: nn.Module,
        shards: list[ShardedParameter],
        name: str,
        rank: int,
        tree: "Tree[Unit]",
    ) -> None:
        self.wrapper = wrapper
        self.shards = shards
        self.name = name
        self.tree = tree
        self._module = module
        self._rank = rank
        self._is_gathered = False
        self._arrival: torch.cuda.Event | None = None  # of a gather that nothing has waited for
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
        object.__setattr__(self.wrapper, "training_state", after)  # a module's own is slow
        self._trace(note)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if in_backward():
            # A checkpoint outside the wrapper is recomputing. Backward will need the parameters
            # next, so they stay gathered.
            self.move(Event.REPLAY)
            self.tree.open_backward()
            self.gather(anew=False)
            return self._call(args, kwargs)

        if self._is_held:
            return self._call(args, kwargs)
        if self.tree.await_turn:
            self.tree.await_turn(self)

        self.tree.settle()
        self.move(Event.START_FORWARD)
        if self.tree.depth == 0:
            self.tree.expect_changes()
            self.tree.last_called = None
            if torch.is_grad_enabled():
                self.tree.reserve_gradients()
        self.tree.depth += 1
        try:
            self.gather()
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
                self._bind([shard.views() for shard in self.shards])
            return module(*args, **kwargs)

        call = object()
        views = self._differentiable_views(call)
        self._bind(views)
        inputs = [x for x in tensors_in(*args, *kwargs.values()) if x.grad_fn is not None]
        older = {tensor.grad_fn for tensor in _with_bases(inputs)}
        if inputs and not any(shard.master.requires_grad for shard in self.shards):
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
        trained = [shard for shard in self.shards if shard.master.requires_grad]
        masters = [shard.master for shard in trained]
        outputs = _Unshard.apply(self, call, trained, *masters) if trained else ()
        views = dict(zip(trained, _by_shard(outputs, trained), strict=True))
        return [views[shard] if shard in views else shard.views() for shard in self.shards]

    def _start_backward(
        self, call: object, views: _Views, upcoming: "Unit | None", grad: torch.Tensor
    ) -> None:
        if call in self._calls_in_backward:
            return
        self.move(Event.START_BACKWARD)
        self.tree.open_backward()
        self._calls_in_backward[call] = backward_pass()
        self.gather(anew=False)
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
        for shard, pieces in zip(shards, _by_shard(grads, shards), strict=True):
            gradient, full = shard.gradient, shard.join(pieces)
            gradient.note_use(pieces)
            if self.tree.keeps == "whole" and self.tree.is_accumulating:
                gradient.keep_whole(full)
            elif gradient.whole_sum is None:
                self._reduce_scatter(shard, full)
            else:
                self._reduce_scatter(shard, gradient.take_whole().add_(full))

    def finish_gradients(self) -> None:
        """Do what is left for the gradients that the last backward pass has not reached."""
        for shard in self.shards:
            if shard.gradient.whole_sum is not None:
                self._reduce_scatter(shard, shard.gradient.take_whole())
            elif shard.gradient.is_unfinished:
                with self.tree.reduce_stream.borrowing(None):
                    self._accumulate(shard, None)

    def _reduce_scatter(self, shard: ShardedParameter, full: torch.Tensor) -> None:
        wrapper = self.wrapper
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

    def _accumulate(self, shard: ShardedParameter, grad: torch.Tensor | None) -> None:
        tree = self.tree
        average = shard.replicas.size() > 1 and not tree.is_accumulating
        if average:
            self._trace("all-reduce of %d elements", shard.master.numel())
        stays = tree.is_accumulating and tree.keeps != "none"
        if addition := shard.gradient.add_shard(grad, average, stays):
            tree.add_on_arrival(addition)

    def _end_call(self, call: object) -> None:
        if self._calls_in_backward.get(call, backward_pass()) != backward_pass():
            return  # the inner pass of a reentrant checkpoint, after which the call goes on
        self._calls_in_backward.pop(call, None)
        if not self._calls_in_backward and not self._stays_gathered:
            self.release()

    def end_backward(self) -> None:
        self.move(Event.END_BACKWARD)
        self._calls_in_backward.clear()
        self.release()

    def release(self) -> None:
        """Take the gathered parameters from the modules, and free those that aren't kept."""
        for shard in self.shards if self._is_bound else ():
            shard.unbind()
        self._is_bound = False
        if self._is_gathered and not self._stays_gathered and self.tree.keeps != "whole":
            self._is_gathered = False
            self.tree.retire(self, self.wrapper.prefetch)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Leave the parameters with the modules, for passes without gradients."""
        self.gather()
        self._bind([shard.views() for shard in self.shards])
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self.release()

    def gather_for_others(self) -> None:
        """Take part in a gather that only other ranks need."""
        is_in_use = self._is_gathered
        self.gather()
        if not is_in_use:
            self.release()

    def gather(self, anew: bool = True) -> None:
        """Let the computation that follows use the gathered copy.

        Args:
            anew: gather even if there is a copy, unless it is kept and known to be up to date.
        """
        shards, version = self.shards, self.tree.version
        if anew and self.tree.keeps == "whole":
            anew = not all(shard.is_up_to_date(version) for shard in shards)
        if anew or not self._is_gathered:
            self._start_gather()
        if self._arrival is not None:
            self.tree.gather_stream.hold_compute(self._arrival)
            self._arrival = None

    def _start_gather(self) -> None:
        tree = self.tree
        tree.free_retired(only=self)
        with tree.gather_stream.active():
            for shard in self.shards:
                self._trace("all-gather of %d elements a rank", shard.master.numel())
                shard.gather(tree.version, keeps_shard=tree.keeps == "shards")
        self._arrival = tree.gather_stream.mark()
        self._is_gathered = True

    def _bind(self, views: _Views) -> None:
        for shard, pieces in zip(self.shards, views, strict=True):
            shard.bind(pieces)
        self._is_bound = True

    def _trace(self, message: str, *values: Any) -> None:
        trace.debug("rank %d | %s | " + message, self._rank, self.name, *values)


def _by_shard(pieces: Sequence[Any], shards: list[ShardedParameter]) -> list[Sequence[Any]]:
    ends = itertools.accumulate([len(shard.pieces) for shard in shards], initial=0)
    return [pieces[start:end] for start, end in itertools.pairwise(ends)]


def _with_bases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A view that is changed in place loses its hooks, but its base keeps them."""
    return tensors + [base for base in map(base_of, tensors) if base is not None]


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
