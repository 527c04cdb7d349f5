"""Finds the tensors in any Python value, and copies the value around them."""

import io
import pickle
from collections.abc import Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import torch

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN = _ATOMS | {tuple, list, dict, set}


class Constant:
    """Marks a value that never changes and needs no gradient, so that nobody looks inside it."""


_FLAT = (torch.Tensor, Constant, *_ATOMS)


class Snapshot:
    """The present state of a value, apart from its tensors, of which it keeps no reference.

    Pickle does the walking, because it knows every container, from dicts to the key/value caches
    of other libraries. Code, modules and what pickle can't copy are shared, not copied.
    """

    def __init__(self, stream: bytes, shared: list[Any]) -> None:
        self._stream = stream
        self._shared = shared

    @classmethod
    def take(cls, value: Any) -> tuple["Snapshot", list[torch.Tensor]]:
        """The snapshot, and each distinct tensor in the value."""
        stream = io.BytesIO()
        walker = _Walker(stream)
        walker.dump(value)
        return cls(stream.getvalue(), walker.shared), walker.tensors

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> Any:
        """A fresh copy of the value as it was, holding these tensors in place of its own."""
        return _Builder(self._stream, [*tensors, *reversed(self._shared)]).load()


class Arguments:
    """A `Snapshot` of a call's arguments, which spares flat ones the walk by pickle."""

    def __init__(self, snapshot: Snapshot | None, template: list[Any]) -> None:
        self._snapshot = snapshot
        self._template = template  # a flat call's, with a tensor's number in a tuple for it

    @classmethod
    def take(
        cls, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple["Arguments", list[torch.Tensor]]:
        if kwargs or not all(isinstance(value, _FLAT) for value in args):
            snapshot, tensors = Snapshot.take((args, kwargs))
            return cls(snapshot, []), tensors
        numbers: dict[torch.Tensor, int] = {}
        template = [
            (numbers.setdefault(x, len(numbers)),) if isinstance(x, torch.Tensor) else x
            for x in args
        ]
        return cls(None, template), list(numbers)

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self._snapshot is not None:
            return self._snapshot.rebuild(tensors)
        return [tensors[x[0]] if x.__class__ is tuple else x for x in self._template], {}


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """The tensors in these values, however deep. Flat arguments are spared the walk by pickle."""
    found: list[torch.Tensor] = []
    for value in values:
        if value.__class__ in _ATOMS:
            continue
        if isinstance(value, torch.Tensor):
            found += (value,)
        elif value.__class__ is tuple:
            found += tensors_in(*value)
        elif not isinstance(value, Constant):
            found += Snapshot.take(value)[1]
    return found


class _Walker(pickle.Pickler):
    """Numbers tensors from 0 up, and shared objects from -1 down."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self.shared: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _PLAIN:
            return None
        if id(obj) not in self._numbers:
            if isinstance(obj, torch.Tensor):
                self._numbers[id(obj)] = len(self.tensors)
                self.tensors.append(obj)
            elif _is_shared(obj):
                self.shared.append(obj)
                self._numbers[id(obj)] = -len(self.shared)
        return self._numbers.get(id(obj))


class _Builder(pickle.Unpickler):
    def __init__(self, stream: bytes, by_number: list[Any]) -> None:
        super().__init__(io.BytesIO(stream))
        self._by_number = by_number

    def persistent_load(self, pid: int) -> Any:
        return self._by_number[pid]


def _is_shared(obj: Any) -> bool:
    if callable(obj) or isinstance(obj, Constant | ModuleType | Enum) or type(obj) is object:
        return True
    try:
        # A string is the name of a global, such as a dtype.
        return isinstance(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return not isinstance(obj, pickle.PickleBuffer)
