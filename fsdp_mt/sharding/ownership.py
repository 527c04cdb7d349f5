"""Which parameters a unit owns, where they are used, and how it regroups them."""

from typing import Any

from fairscale.nn.data_parallel import FullyShardedDataParallel as FairscaleFsdp
from fairscale.nn.misc import FlattenParamsWrapper
from fairscale.nn.misc.flatten_params_wrapper import FlatParameter
from torch import nn

from fsdp_mt.errors import ShardingError
from fsdp_mt.sharding.parameter import Piece, ShardedParameter

Place = tuple[nn.Module, str]
Places = dict[nn.Parameter, list[Place]]


def claim_parameters(module: nn.Module) -> Places:
    """The parameters outside nested units, each with its places. No other unit may have them."""
    places: Places = {}
    _collect(module, "", places, set())
    for param in places:
        vars(param)["_has_owner"] = True
    return places


def _collect(module: nn.Module, prefix: str, places: Places, seen: set[nn.Module]) -> None:
    if isinstance(module, FairscaleFsdp) or module in seen:
        return
    seen.add(module)
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if "_has_owner" in vars(param):
            raise ShardingError(
                f"{prefix}{name} is tied to a parameter of another FSDP unit, and sharding would "
                "untie them. Wrap the modules that share it in one unit."
            )
        places.setdefault(param, []).append((module, name))
    for name, child in module.named_children():
        _collect(child, f"{prefix}{name}.", places, seen)


def pieces_of(master: Any, places: Places) -> list[Piece]:
    """The model's parameters that one of fairscale's sharded parameters holds."""
    if not isinstance(master, FlatParameter):
        return [Piece(master._orig_size, places[master])]
    by_place = {place: where for where in places.values() for place in where}
    return [
        Piece(shape, by_place[module, name])
        for shape, (_, module, name) in zip(master._param_shapes, master._param_infos, strict=True)
    ]


def restore_parameters(shards: list[ShardedParameter], frozen: set[Place]) -> Places:
    """Give the modules whole parameters again, and freeze those at the given places."""
    places: Places = {}
    for shard in shards:
        values = shard.split(shard.gather_copy(shard.master))
        for piece, value in zip(shard.pieces, values, strict=True):
            trained = shard.master.requires_grad and frozen.isdisjoint(piece.places)
            param = nn.Parameter(value.clone(), requires_grad=trained)
            vars(param)["_has_owner"] = True
            places[param] = piece.places
            for module, name in piece.places:
                setattr(module, name, param)
    return places


def reshard(unit: FairscaleFsdp, places: Places) -> None:
    """Redo fairscale's grouping, with one flat parameter for the trained and one for the frozen."""
    module = unit.module.module
    names = {param: name for name, param in module.named_parameters() if param in places}
    if unit.flatten_parameters:
        kinds = ([p for p in names if p.requires_grad == trained] for trained in (True, False))
        groups = [group for group in kinds if group]
    else:
        groups = [[param] for param in names]

    flat = FlattenParamsWrapper(module, param_list=groups if unit.flatten_parameters else [[]])
    unit._fsdp_wrapped_module = flat
    unit.params = list(flat.flat_params or names)
    unit._num_flatten_params = len(flat.flat_params)
    unit._param_name_groups = [[names[param] for param in group] for group in groups]
    unit._shard_parameters_()
