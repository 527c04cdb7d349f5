"""Streams, events and pinned memory. On CPU they do nothing, so that both run one code path."""

import collections
import functools
import os
from contextlib import AbstractContextManager
from typing import Any

import torch


class SideStream:
    """A queue of transfers that runs beside the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index  # torch takes several times as long to read a device
        self._backend = torch.get_device_module(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()

    def active(self) -> AbstractContextManager[Any]:
        """A context in which work is queued here."""
        return self._backend.stream(self._stream)

    def wait_for_compute(self) -> None:
        """Start later work here only after what has been computed so far."""
        self._stream.wait_stream(self._backend.current_stream(self._index))

    def hold_compute(self, event: torch.cuda.Event | None = None) -> None:
        """Make the computation wait for an event of this stream, or for all its work so far."""
        compute = self._backend.current_stream(self._index)
        if event is None:
            compute.wait_stream(self._stream)
        else:
            compute.wait_event(event)

    def mark(self) -> torch.cuda.Event | None:
        """An event that passes when the work queued so far is done."""
        return self._stream.record_event()


class Throttle:
    """Keeps the host from getting more than a few marks ahead of the stream that computes."""

    def __init__(self, device: torch.device, ahead: int) -> None:
        self._device = device
        self._ahead = ahead
        self._marks: collections.deque[torch.cuda.Event] = collections.deque()

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.current_stream(self._device.index).record_event())

    def wait(self) -> None:
        while len(self._marks) > self._ahead:
            self._marks.popleft().synchronize()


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


def synchronize(device: torch.device) -> None:
    """Block the host until the device has done all that is queued."""
    torch.get_device_module(device).synchronize(device)


@functools.cache
def multiplies_natively(device_type: str, dtype: torch.dtype) -> bool:
    """Whether matrix products in this type are worth running as they are.

    Without bf16 units, torch's CPU kernels for 16-bit types are 4 to 70 times slower than fp32's.
    """
    if device_type != "cpu" or dtype.itemsize > 2:
        return True
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def limit_kernel_caches() -> None:
    """Prepare for batches of ever new shapes. Call this before the first matrix product.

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
