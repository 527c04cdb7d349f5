"""A sharded checkpoint: an index, and beside it a folder with a file for each rank.

The index is the state with a meta tensor in the place of each sharded one. It names the files of
its own save, and each of those holds its own name, so shards of different saves can't be mixed.
"""

from pathlib import Path
from typing import Any

import torch

from fsdp_mt.errors import DamagedCheckpointError
from fsdp_mt.serialization import torch_files
from fsdp_mt.serialization.stored_tensors import Key, Slice, StoredTensor, map_tensors


def folder_of(index: Path) -> Path:
    return index.with_suffix(".shards")


def split(
    state: dict[str, Any], save: str, rank: int, ranks: int
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The index and this rank's shard. A state without slices stays as it is, with no shard.

    The first `ranks` ranks hold the state once. Any others are their replicas, and get no shard.
    """
    slices: dict[Key, torch.Tensor] = {}
    placeholders: dict[Slice, torch.Tensor] = {}

    def take_out(key: Key, tensor: Any) -> torch.Tensor:
        if not isinstance(tensor, Slice):
            return tensor
        if tensor not in placeholders:  # a tied tensor is stored under its first key
            dtype = tensor.values.dtype
            placeholders[tensor] = torch.empty(tensor.shape, dtype=dtype, device="meta")
            if tensor.values.numel():
                slices[key] = tensor.values
        return placeholders[tensor]

    index = map_tensors(state, take_out)
    if not placeholders:
        return index, None
    names = [f"{save}-rank{number}.pt" for number in range(ranks)]
    shard = {"name": names[rank], "slices": slices} if rank < ranks else None
    return index | {"shards": names}, shard


def paths_of(index: dict[str, Any], path: Path) -> list[Path]:
    """The files that a checkpoint's tensors are in, if it is sharded. All must be there."""
    folder = folder_of(path.resolve() if path.is_symlink() else path)
    paths = [folder / Path(name).name for name in index.get("shards", ())]
    if paths and not folder.is_dir():
        raise DamagedCheckpointError(
            f"{path} is a sharded checkpoint, and {folder}, the folder of its tensors, is missing. "
            "The two must be moved and renamed together."
        )
    for shard in paths:
        if not shard.is_file():
            raise DamagedCheckpointError(f"{shard}, a shard of {path.name}, is missing.")
    return paths


def join(index: dict[str, Any], paths: list[Path]) -> dict[str, Any]:
    """The state as a full checkpoint has it, but with the tensors left in the shards."""
    parts: dict[Key, list[StoredTensor]] = {}
    for path in paths:
        shard = torch_files.load(path)
        name = shard.get("name") if isinstance(shard, dict) else None
        if name != path.name:
            raise DamagedCheckpointError(
                f"{path} belongs to another save or rank: it was written as {name or 'no shard'}."
            )
        for key, values in shard["slices"].items():
            parts.setdefault(key, []).append(values)

    joined: dict[int, torch.Tensor] = {}

    def fill_in(key: Key, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta and key in parts:
            joined[id(tensor)] = StoredTensor.join(parts[key]).part(0, tensor.shape)
        return joined.get(id(tensor), tensor)

    return map_tensors({key: index[key] for key in index if key != "shards"}, fill_in)
