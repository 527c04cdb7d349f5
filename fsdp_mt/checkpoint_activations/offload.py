"""Keeps the inputs of recomputed modules in host memory between forward and backward.

Layers are wrapped one by one, so no object owns them all. What their calls share is found from
their inputs, and lives as long as the autograd graph of the forward pass.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_mt import devices
from fsdp_mt.torch_compat import tree_leaves, version_of

_METADATA_KEY = "fsdp_mt.offload"


class _HostCopy(weakref.ref):
    """A tensor in pinned host memory, and on its way back once it is prefetched.

    It is a weak reference to the original, so that the original leads to it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.version = version_of(tensor)
        self.stream = devices.activation_stream(tensor.device)
        self._device = tensor.device
        self._host = devices.host_buffer(tensor, tensor.device)
        self._arriving: tuple[Tensor, torch.cuda.Event | None] | None = None
        self.stream.wait_for_compute()
        with self.stream.active():
            devices.download(tensor.detach(), self._host)

    @classmethod
    def of(cls, tensor: Tensor) -> "_HostCopy":
        """Every decoder layer gets the same encoder output, which is copied only once."""
        for reference in weakref.getweakrefs(tensor):
            if isinstance(reference, cls) and reference.version == version_of(tensor):
                return reference
        return cls(tensor)

    def prefetch(self) -> tuple[Tensor, torch.cuda.Event | None]:
        if self._arriving is None:
            with self.stream.active():
                self._arriving = (devices.upload(self._host, self._device), self.stream.mark())
        return self._arriving

    def fetch(self) -> Tensor:
        tensor, arrived = self.prefetch()
        self._arriving = None
        self.stream.hold_compute(arrived)
        devices.keep_for_current_stream(tensor)
        return tensor


@dataclass
class _ForwardPass:
    """Remembers the last call that has offloaded. It hangs on the nodes of the autograd graph."""

    last_call: "weakref.ref[HostInputs] | None" = None

    @classmethod
    def behind(cls, tensors: Iterable[Tensor]) -> "_ForwardPass":
        """The pass of the nearest marked node that these were computed from, or a new one."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        seen = {None}
        for node in nodes:  # breadth first, as the list grows
            if node not in seen:
                if _METADATA_KEY in node.metadata:
                    return node.metadata[_METADATA_KEY]
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return cls()

    def mark(self, values: Iterable[Any]) -> None:
        """Let later calls find this pass from anything that is computed from these values."""
        nodes: list[Any] = [value.grad_fn for value in values if isinstance(value, Tensor)]
        for node in filter(None, nodes):
            node.metadata[_METADATA_KEY] = self


class HostInputs:
    """What one call has offloaded. It knows the call before it, which backward needs next."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.copies: list[_HostCopy] = []
        self._pass = _ForwardPass.behind(inputs)
        self._pass.mark(inputs)  # for other calls on the same inputs
        self._previous, self._pass.last_call = self._pass.last_call, weakref.ref(self)

    def pack(self, tensor: Tensor) -> int:
        self.copies.append(_HostCopy.of(tensor))
        return len(self.copies) - 1

    def unpack(self, index: int) -> Tensor:
        tensor = self.copies[index].fetch()
        previous = self._previous() if self._previous else None
        if previous is not None and index == len(self.copies) - 1:
            for copy in previous.copies:
                copy.prefetch()
        return tensor

    def note_output(self, output: Any) -> None:
        """Make this call known to the calls that depend on its output."""
        self._pass.mark(tree_leaves(output))

    def finish(self) -> None:
        """The copies ran beside the call. After this, the originals may be changed or freed."""
        for stream in {copy.stream for copy in self.copies}:
            stream.hold_compute()
