"""Counts what work on CPU tensors asks of the host: calls, operations and reads of values.

On a GPU, each operation would be a kernel to launch, and each read a wait for the device.
"""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.trainees import Trainee

# Operators that launch nothing, beside those that torch marks as views.
_FREE = {"_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes", "set_"}
_FREE |= {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
# Operators whose result, or the shape of whose result, the host can't know without the values.
_READING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SEEDS_OF_DROPOUT = os.path.join("fsdp_mt", "nn", "dropout.py")


class Read(NamedTuple):
    kind: str
    place: str  # the nearest line outside torch
    is_in_micro_batch: bool = False

    @property
    def is_exempt(self) -> bool:
        """CPU dropout reads its seed from torch's generator, which dropout on a GPU doesn't."""
        return _SEEDS_OF_DROPOUT in self.place


class Tally(NamedTuple):
    operations: Counter[str]  # aten operators other than views and allocations
    reads: list[Read]


class Cost(NamedTuple):
    """Of one update."""

    calls: int
    operations: Counter[str]
    reads: list[Read]


def cost_of_update(trainee: Trainee) -> Cost:
    """Takes two updates, because counting operations adds calls."""
    calls = count_calls(trainee.update)
    return Cost(calls, *count_operations(trainee.update, trainee.micro_batch_methods()))


def count_calls(work: Callable[[], Any]) -> int:
    """Of Python and C functions, by this thread."""
    calls = 0

    def note(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal calls
        calls += event in ("call", "c_call")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    return calls


def count_operations(
    work: Callable[[], Any], micro_batch_methods: Iterable[tuple[Any, str]] = ()
) -> Tally:
    """The micro-batches reach from the first to the last call of those methods or of backward.

    So a read between two micro-batches is in one: it would hold up the second just the same.
    """
    recorder = _Recorder()
    with contextlib.ExitStack() as stack:
        # These two reach no operator, and a `TorchFunctionMode` is off during backward.
        for name in ("tolist", "numpy"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, recorder.reading(name)))
        for owner, name in (*micro_batch_methods, (torch.autograd, "backward")):
            marked = recorder.marking(getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, marked))
        with recorder:
            work()
    inside = range(min(recorder.marks, default=0), max(recorder.marks, default=0))
    reads = [read._replace(is_in_micro_batch=n in inside) for n, read in enumerate(recorder.reads)]
    return Tally(recorder.operations, reads)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.reads: list[Read] = []
        self.marks: list[int] = []  # the number of reads at each edge of a micro-batch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "aten":
            if _reads_values(func, args, kwargs):
                self.reads.append(Read(name, _caller()))
            if not (_is_view(func) or name in _FREE):
                self.operations[name] += 1
        return func(*args, **kwargs)

    def reading(self, name: str) -> Callable[..., Any]:
        method = getattr(torch.Tensor, name)

        def read(*args: Any, **kwargs: Any) -> Any:
            self.reads.append(Read(name, _caller()))
            return method(*args, **kwargs)

        return read

    def marking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            self.marks.append(len(self.reads))
            result = method(*args, **kwargs)
            self.marks.append(len(self.reads))
            return result

        return marked


def _is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = func.overloadpacket.__name__
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _READING


def _caller() -> str:
    frame = sys._getframe()
    ignored = (__file__, os.path.dirname(torch.__file__) + os.sep)
    while frame.f_back and frame.f_code.co_filename.startswith(ignored):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
