"""The two stand-ins for a tensor in a state: a rank's slice of it, and its place in files."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fsdp_mt.errors import CheckpointError
from fsdp_mt.torch_compat import tensor_without_data

Key = tuple[Any, ...]  # the way to a tensor through a state's containers


@dataclass(frozen=True, eq=False)
class Slice:
    """This rank's part of a tensor. Laid end to end in rank order, the parts are the whole."""

    shape: torch.Size  # of the whole
    values: torch.Tensor  # flat, and perhaps empty


def map_tensors(value: Any, function: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `function(key, tensor)` for each tensor."""
    if isinstance(value, torch.Tensor | Slice):
        return function(key, value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for name, item in value.items():
            mapped[name] = map_tensors(item, function, (*key, name))
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, function, (*key, n)) for n, item in enumerate(value))
    return value


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    path: Path
    identity: tuple[int, ...]  # of the file that was at this path then
    offset: int
    size: int

    def read_into(self, buffer: memoryview) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if identify(file.fileno()) != self.identity or file.readinto(buffer) != self.size:
                raise CheckpointError(f"{self.path} changed while it was read. Try again.")


class HeldBytes(NamedTuple):
    """An extent that no file has."""

    content: bytes
    offset: int
    size: int

    def read_into(self, buffer: memoryview) -> None:
        buffer[:] = self.content[self.offset : self.offset + self.size]


def identify(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns


class StoredTensor(torch.Tensor):
    """A tensor that stays on disk. Any operation reads it anew, and `part` narrows it for free.

    A mapped file would do the same, but the pages that were read would stay in the process's
    memory, beside their copies.
    """

    _extents: Sequence[Extent | HeldBytes]

    def __new__(
        cls, extents: Sequence[Extent | HeldBytes], shape: Sequence[int], dtype: torch.dtype
    ) -> "StoredTensor":
        tensor = tensor_without_data(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._extents = extents
        return tensor

    @classmethod
    def join(cls, parts: Sequence["StoredTensor"]) -> "StoredTensor":
        """The elements of all parts, in one dimension."""
        extents = [extent for part in parts for extent in part._extents]
        return cls(extents, [sum(part.numel() for part in parts)], parts[0].dtype)

    def part(self, start: int, shape: Sequence[int]) -> "StoredTensor":
        """The tensor of this shape whose elements start at `start` of the flattened whole."""
        skip, wanted = start * self.itemsize, torch.Size(shape).numel() * self.itemsize
        extents = []
        for extent in self._extents:
            size = min(extent.size - skip, wanted)
            if size > 0:
                extents.append(extent._replace(offset=extent.offset + skip, size=size))
                wanted -= size
            skip = max(0, skip - extent.size)
        if wanted:
            raise CheckpointError(f"A stored tensor is too short for the shape {tuple(shape)}.")
        return StoredTensor(extents, shape, self.dtype)

    def with_rows(self, rows: torch.Tensor) -> "StoredTensor":
        flat = rows.to(self.dtype).reshape(-1).clone(memory_format=torch.contiguous_format)
        content = flat.view(torch.uint8).numpy().tobytes()
        extents = [*self._extents, HeldBytes(content, 0, len(content))]
        return StoredTensor(extents, (len(self) + len(rows), *self.shape[1:]), self.dtype)

    def read(self) -> torch.Tensor:
        return self._read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def _read_into(self, tensor: torch.Tensor) -> torch.Tensor:
        buffer = tensor.detach().view(-1).view(torch.uint8).numpy().data
        for extent in self._extents:
            extent.read_into(buffer[: extent.size])
            buffer = buffer[extent.size :]
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.read()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<stored tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.copy_.default and _can_receive(*args[:2]):
            return args[1]._read_into(args[0])
        return function(*read_all(args), **read_all(kwargs or {}))


def _can_receive(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether the bytes can go straight there. Buffers on the way would leave holes in the heap."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    is_plain = type(target) in (torch.Tensor, torch.nn.Parameter) and target.is_contiguous()
    return is_alike and is_plain and target.device.type == "cpu" and target.numel() > 0


def flat_part(tensor: torch.Tensor, start: int, shape: Sequence[int]) -> torch.Tensor:
    """Consecutive elements of a tensor, in a new shape. A stored tensor's stay on disk."""
    if isinstance(tensor, StoredTensor):
        return tensor.part(start, shape)
    return tensor.reshape(-1).narrow(0, start, torch.Size(shape).numel()).view(shape)


def with_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The tensor with these rows after its own. A stored tensor's own stay on disk."""
    if not len(rows):
        return tensor
    return tensor.with_rows(rows) if isinstance(tensor, StoredTensor) else torch.cat([tensor, rows])


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor.clone()


def read_all(value: Any) -> Any:
    """The value with its stored tensors in memory. Tied ones stay tied."""
    done: dict[int, torch.Tensor] = {}

    def read(key: Key, tensor: Any) -> Any:
        if isinstance(tensor, StoredTensor) and id(tensor) not in done:
            done[id(tensor)] = tensor.read()
        return done.get(id(tensor), tensor)

    return map_tensors(value, read)
