"""Keeps the inputs of recomputed modules in host memory between forward and backward."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_mt import devices
from fsdp_mt.torch_compat import version_of

_stream_of = functools.cache(devices.SideStream)


class _HostCopy:
    """A tensor in pinned host memory, and on its way back once it is prefetched."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.version = version_of(tensor)
        self.stream = _stream_of(tensor.device)
        self._device = tensor.device
        self._host = devices.host_buffer(tensor, tensor.device)
        self._arriving: tuple[torch.Tensor, torch.cuda.Event | None] | None = None
        self.stream.wait_for_compute()
        with self.stream.active():
            devices.download(tensor.detach(), self._host)

    def prefetch(self) -> tuple[torch.Tensor, torch.cuda.Event | None]:
        if self._arriving is None:
            with self.stream.active():
                self._arriving = (devices.upload(self._host, self._device), self.stream.mark())
        return self._arriving

    def fetch(self) -> torch.Tensor:
        tensor, arrived = self.prefetch()
        self._arriving = None
        self.stream.hold_compute(arrived)
        devices.keep_for_current_stream(tensor)
        return tensor


# Every decoder layer gets the same encoder output, which is copied only once.
_copy_of: WeakIdKeyDictionary = WeakIdKeyDictionary()


class HostInputs:
    """What one call has offloaded. It knows the call before it, which backward needs next."""

    _latest: Callable[[], "HostInputs | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self.copies: list[_HostCopy] = []
        self._previous = HostInputs._latest
        HostInputs._latest = weakref.ref(self)

    def pack(self, tensor: torch.Tensor) -> int:
        copy = _copy_of[tensor]() if tensor in _copy_of else None
        if copy is None or copy.version != version_of(tensor):
            copy = _HostCopy(tensor)
            _copy_of[tensor] = weakref.ref(copy)
        self.copies.append(copy)
        return len(self.copies) - 1

    def unpack(self, index: int) -> torch.Tensor:
        tensor = self.copies[index].fetch()
        previous = self._previous()
        if previous is not None and index == len(self.copies) - 1:
            for copy in previous.copies:
                copy.prefetch()
        return tensor

    def finish(self) -> None:
        """The copies ran beside the call. After this, the originals may be changed or freed."""
        for stream in {copy.stream for copy in self.copies}:
            stream.hold_compute()
