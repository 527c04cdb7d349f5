"""The FSDP subclass: fairscale flattens and shards, and `runtime` takes the place of its hooks."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import FullyShardedDataParallel as FairscaleFsdp
from fairscale.nn.data_parallel import TrainingState
from torch import nn

from fsdp_mt import devices
from fsdp_mt.distributed import collectives
from fsdp_mt.distributed.groups import split_group
from fsdp_mt.errors import ShardingError
from fsdp_mt.modules import QuickModes
from fsdp_mt.optim.norm import squared_norm
from fsdp_mt.sharding.named_optimizer_state import name_state, shard_state
from fsdp_mt.sharding.ownership import (
    Place,
    Places,
    claim_parameters,
    pieces_of,
    reshard,
    restore_parameters,
)
from fsdp_mt.sharding.parameter import ShardedParameter
from fsdp_mt.sharding.runtime import Unit
from fsdp_mt.sharding.shard_layout import Layout, clean_name
from fsdp_mt.sharding.states import Event
from fsdp_mt.sharding.tree import Tree
from fsdp_mt.torch_compat import tree_any_only, tree_map_only


class FullyShardedDataParallel(QuickModes, FairscaleFsdp):
    """fairscale's FSDP for CPU and CUDA ranks, with gradients that equal one plain process's.

    It takes fairscale's arguments. What differs:

    - It runs on gloo, and without any process group.
    - `compute_dtype` may be bf16. Master weights and their gradients stay fp32.
    - Units may be skipped, frozen in part, called repeatedly, and recomputed from either side.
    - With `shard_group_size`, each group of so many consecutive ranks holds the model once.
    - Gradients are reduced unit by unit in every backward pass, so `bucket_cap_mb` changes nothing,
      and `no_sync` saves only the traffic between those groups.
    - Full optimizer states are keyed by parameter name.
    - With `prefetch`, the default on CUDA, a unit is gathered while the one before it runs.
    """

    _is_root: bool | None
    _unit: Unit
    training_state: TrainingState

    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        process_group_reduce_scatter: Any = "default",
        *args: Any,
        prefetch: bool | None = None,
        shard_group_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        if process_group is None:
            process_group = dist.group.WORLD or collectives.SingleProcess()
        device = kwargs.get("compute_device") or _default_device(module, process_group)
        kwargs["compute_device"] = torch.device(device)
        self._all_ranks, self._groups = process_group, split_group(process_group, shard_group_size)
        process_group = self._groups.shards
        if isinstance(process_group_reduce_scatter, dist.ProcessGroup):
            process_group_reduce_scatter = split_group(
                process_group_reduce_scatter, shard_group_size
            ).shards

        # fairscale can't flatten frozen with trained parameters, so `freeze` parts them afterwards.
        places = claim_parameters(module)
        frozen = {where[0] for param, where in places.items() if not param.requires_grad}
        for param in places:
            param.requires_grad_(True)
        with _quiet_fairscale():
            super().__init__(module, process_group, process_group_reduce_scatter, *args, **kwargs)
        if self.move_grads_to_cpu != self.move_params_to_cpu:
            raise ShardingError(
                "move_grads_to_cpu must equal move_params_to_cpu: gradients stay with weights."
            )
        self._has_transfers = self._all_ranks.size() > 1 or self.move_params_to_cpu
        is_useful = self.compute_device.type == "cuda" and self._has_transfers
        self.prefetch = is_useful if prefetch is None else prefetch
        for master in self.params if self._groups.replicas.size() > 1 else ():
            # Replicas that started from different seeds would never meet.
            own = master.data.to(self.compute_device).contiguous()
            master.data.copy_(collectives.broadcast(own, self._groups.replicas))
        self._shards: list[ShardedParameter] = []
        self._place_shards(places)
        if frozen:
            self._freeze(frozen)

    def _place_shards(self, places: Places) -> None:
        self._shards.clear()  # in place, as the unit may have this list already
        for master in self.params:
            if self.move_params_to_cpu:
                master.data = devices.host_buffer(master, self.compute_device).copy_(master.data)
            else:
                master.data = master.data.to(self.compute_device)
            master.data = master.data.contiguous()
            pieces = pieces_of(master, places)
            placement = self.compute_device, self.compute_dtype, self.move_params_to_cpu
            self._shards.append(ShardedParameter(master, pieces, self._groups, *placement))
        self._unbind()

    def _unbind(self) -> None:
        vars(self.module.module).pop("_unflattened_param_views", None)
        for shard in self._shards:
            shard.unbind()

    def _freeze(self, frozen: set[Place]) -> None:
        """Shard this unit anew, with the parameters at these places frozen and kept apart."""
        places = restore_parameters(self._shards, frozen)
        with _quiet_fairscale():
            reshard(self, places)
        self._place_shards(places)

    def _lazy_init(self) -> None:
        if self._is_root is not None:
            return
        units = [each for each in self.modules() if isinstance(each, FullyShardedDataParallel)]
        if len({unit._groups.replicas.size() for unit in units}) > 1:
            raise ShardingError("The units' shard_group_size differs. Give all of them the same.")
        self._set_is_root()
        tree: Tree[Unit] = Tree(self.compute_device, any(unit._has_transfers for unit in units))
        for path, module in self.named_modules():
            if isinstance(module, FullyShardedDataParallel):
                module._join_tree(tree, clean_name(path) or "the root unit")
        self._cast_buffers()

    def _join_tree(self, tree: Tree[Unit], name: str) -> None:
        rank = self._all_ranks.rank()
        self._unit = Unit(self, self.module.module, self._shards, name, rank, tree)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._lazy_init()
        if self._is_root and self.mixed_precision:
            args, kwargs = _cast((args, kwargs), {torch.float32}, self.compute_dtype)
        elif self.force_input_to_fp32 and not self.mixed_precision:
            args, kwargs = _cast((args, kwargs), {torch.float16, torch.bfloat16}, torch.float32)
        output = self._unit.forward(args, kwargs)
        if self.clear_autocast_cache:
            torch.clear_autocast_cache()
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Leave the replicas' gradients apart until a backward pass outside this context."""
        self._lazy_init()
        tree = self._unit.tree
        before, tree.is_accumulating = tree.is_accumulating, True
        try:
            yield
        finally:
            tree.is_accumulating = before

    @contextlib.contextmanager
    def summon_full_params(self, recurse: bool = True, volatile: bool = False) -> Iterator[None]:
        """Give the modules their whole fp32 parameters. Changes are kept, unless `volatile`."""
        self._lazy_init()
        self._unit.tree.settle()
        with contextlib.ExitStack() as stack:
            for module in list(self.modules()) if recurse else [self]:
                if isinstance(module, FullyShardedDataParallel):
                    stack.enter_context(module._summon(volatile))
            yield

    @contextlib.contextmanager
    def _summon(self, volatile: bool) -> Iterator[None]:
        self._unit.move(Event.SUMMON)
        self._unit.release()
        masters = [param.data for param in self.params]
        for shard in self._shards:
            size = shard.master._orig_size  # type: ignore[attr-defined]
            shard.master.data = shard.gather_copy(shard.master)[: size.numel()].view(size)
        try:
            with self.module.unflatten_params():
                yield
        finally:
            devices.synchronize(self.compute_device)  # uploads may still be reading the masters
            for param, master in zip(self.params, masters, strict=True):
                if not volatile:
                    master.copy_(self._get_shard(param.data)[0].view_as(master))
                param.data = master
            for shard in self._shards:
                shard.forget_copies()
            self._unbind()
            self._unit.move(Event.RELEASE)

    def _load_state_dict(self, state_dict: dict[str, torch.Tensor], strict: bool = True) -> Any:
        if self._return_full_state_dict:
            return super()._load_state_dict(state_dict, strict)
        self._lazy_init()
        devices.synchronize(self.compute_device)
        return self.module.load_state_dict(state_dict, strict)

    def _free_full_params(self, params: Any = None) -> None:
        self._unit.release()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip by the norm over all ranks' shards, and return that norm."""
        grads = [param.grad for param in self.params_with_grad]
        total = torch.zeros((), dtype=torch.float64, device=self.compute_device)
        if norm_type == math.inf:
            total += max((float(grad.abs().max()) for grad in grads), default=0.0)
            norm = collectives.all_reduce(total, self._all_ranks, dist.ReduceOp.MAX)
        else:
            if norm_type == 2:
                total += squared_norm(grads)
            else:
                total += sum(float(grad.double().abs().pow(norm_type).sum()) for grad in grads)
            norm = self.sum_over_shards(total) ** (1 / norm_type)
        factor = max_norm / (float(norm) + 1e-6)
        if factor < 1:
            for grad in grads:
                grad.mul_(factor)
        return norm.float()

    def unit_tree(self) -> Tree[Unit]:
        """What this unit shares with all others under its root."""
        self._lazy_init()
        return self._unit.tree

    def sum_over_shards(self, value: torch.Tensor) -> torch.Tensor:
        """All ranks take part, as a sum within each group could differ in its last bit."""
        total = collectives.all_reduce(value.to(self.compute_device), self._all_ranks)
        replicas = self._groups.replicas.size()
        return total if replicas == 1 else total / replicas

    def gather_full_optim_state_dict(self, optim: Any, **ignored: Any) -> dict[str, Any] | None:
        """The optimizer's whole state, by parameter name, on rank 0. Every rank must call it."""
        state = name_state(Layout(self), optim)
        return state if self._all_ranks.rank() == 0 else None

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: Any) -> dict[str, Any]:
        """This rank's part of a whole optimizer state, for an optimizer of `parameters()`."""
        return shard_state(Layout(self), full_optim_state_dict, list(self.parameters()))

    def __getstate__(self) -> Any:
        raise ShardingError(
            "A sharded module can't be copied or pickled, as it holds only this rank's part. "
            "Save its state_dict() instead."
        )


def _default_device(module: nn.Module, group: Any) -> torch.device:
    for param in module.parameters():
        if param.is_cuda:
            return param.device
    on_gloo = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) == dist.Backend.GLOO
    if torch.cuda.is_available() and not on_gloo:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _cast(value: Any, sources: set[torch.dtype], dtype: torch.dtype) -> Any:
    """Cast the tensors in a value. Containers are rebuilt only if there is any to cast."""
    if not tree_any_only(torch.Tensor, lambda tensor: tensor.dtype in sources, value):
        return value
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.dtype in sources else t, value)


@contextlib.contextmanager
def _quiet_fairscale() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        yield
