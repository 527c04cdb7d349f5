"""Streams, events and pinned memory. On CPU they do nothing, so that both run one code path."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from fsdp_mt.torch_compat import cpu_has_bf16_units

_NOTHING = contextlib.nullcontext()


class SideStream:
    """A queue of transfers that runs beside the stream that computes.

    Args:
        is_needed: if not, its work runs on the stream that computes, which costs the host less.
    """

    def __init__(self, device: torch.device, is_needed: bool = True) -> None:
        self._index = device.index  # torch takes several times as long to read a device
        self._stream = torch.cuda.Stream(device) if is_needed and device.type == "cuda" else None
        self._borrowed: tuple[torch.Tensor | None, torch.cuda.Event] | None = None

    def active(self) -> AbstractContextManager[Any]:
        """A context in which work is queued here."""
        return _NOTHING if self._stream is None else torch.cuda.stream(self._stream)

    def mark(self) -> torch.cuda.Event | None:
        """An event that passes when the work queued so far is done."""
        return None if self._stream is None else self._stream.record_event()

    def mark_compute(self) -> torch.cuda.Event | None:
        """An event that passes when what has been computed so far is done."""
        return None if self._stream is None else self._compute.record_event()

    def wait_for_compute(self, event: torch.cuda.Event | None = None) -> None:
        """Start later work here only after that event, or after what has been computed so far."""
        if self._stream is not None:
            self._stream.wait_event(event or self._compute.record_event())

    def hold_compute(self, event: torch.cuda.Event | None = None) -> None:
        """Make the computation wait for an event of this stream, or for all its work so far."""
        if self._stream is not None:
            self._compute.wait_event(event or self._stream.record_event())

    @contextlib.contextmanager
    def borrowing(self, tensor: torch.Tensor | None) -> Iterator[None]:
        """Queue work here that reads a tensor which has just been computed.

        The tensor is held until the next one comes. `record_stream` would free its memory only
        when the device gets there, so a host that is far ahead would pile such tensors up.
        """
        self.give_back()
        self.wait_for_compute()
        try:
            with self.active():
                yield
        finally:
            if self._stream is not None:
                self._borrowed = tensor, self._stream.record_event()

    def give_back(self) -> None:
        """Make the computation wait for the work on the borrowed tensor, and let that go."""
        if self._borrowed is not None:
            self.hold_compute(self._borrowed[1])
            self._borrowed = None

    @property
    def _compute(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._index)


@functools.cache
def activation_stream(device: torch.device) -> SideStream:
    """The device's one stream for offloaded activations. Each would cache memory of its own."""
    return SideStream(device)


def keep_for_current_stream(tensor: torch.Tensor) -> None:
    """Keep the allocator from reusing another stream's memory while this one may still read it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.get_device()))


def host_buffer(like: torch.Tensor, peer: torch.device) -> torch.Tensor:
    """New host memory, pinned if it is exchanged with a GPU."""
    return torch.empty_like(like, device="cpu", pin_memory=peer.type == "cuda")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a host tensor on the device: separate storage on CPU too, as it is on a GPU."""
    return tensor.to(device, non_blocking=True, copy=True)


def upload_into(target: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy into memory of the device, and return that."""
    return target.copy_(tensor, non_blocking=True)


def upload_batch(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A part of a batch on the device. A copy from unpinned memory could make the host wait."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def download(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Start a copy into a `host_buffer`, and return that. It may be read after the next wait."""
    return host.copy_(tensor, non_blocking=True)


def synchronize(device: torch.device) -> None:
    """Block the host until the device has done all that is queued."""
    torch.get_device_module(device).synchronize(device)


@functools.cache
def multiplies_natively(device_type: str, dtype: torch.dtype) -> bool:
    """Whether matmuls in this type are worth running as they are.

    Without bf16 units, torch's CPU kernels for 16-bit types are 4 to 70 times slower than fp32's.
    """
    if device_type != "cpu" or dtype.itemsize > 2:
        return True
    return dtype == torch.bfloat16 and cpu_has_bf16_units()


def limit_kernel_caches() -> None:
    """Prepare for batches of ever new shapes. Call this before the first matmul.

    oneDNN compiles a kernel of half a megabyte for each shape, and two caches keep the last 1,024.
    Batches rarely repeat a shape, so only the layers of one batch gain from them. cuDNN's attention
    also plans each new shape, which torch's other kernels needn't.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    torch.backends.cuda.enable_cudnn_sdp(False)


def tune_malloc_of_children() -> None:
    """Have processes that start from now on reuse the memory of CPU tensors.

    glibc's caches of small blocks keep the scraps beside an aligned block, so that the next tensor
    of that size doesn't fit in its place. It also gives memory back that the next update needs.
    """
    settings = ("tcache_count=0", "mxfast=0", f"mmap_threshold={2**25}", f"trim_threshold={2**30}")
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{each}" for each in settings))
