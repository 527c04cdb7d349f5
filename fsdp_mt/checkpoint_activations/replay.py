"""One call of a module, whose saved tensors are dropped, and made again when backward wants one."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fsdp_mt.checkpoint_activations.fairscale_flags import Flags, may_be_told
from fsdp_mt.checkpoint_activations.offload import HostInputs
from fsdp_mt.checkpoint_activations.selective import KeptMatmuls
from fsdp_mt.checkpoint_activations.surroundings import Surroundings
from fsdp_mt.errors import ReplayError
from fsdp_mt.nn.saved_tensors import keeps_briefly
from fsdp_mt.snapshot import Arguments
from fsdp_mt.torch_compat import current_saved_tensor_hooks, version_of

_NOTHING = contextlib.nullcontext()


class _Slot:
    """What autograd holds in the place of a saved tensor. The tensor goes when the slot does."""

    __slots__ = ("__weakref__", "tensor")
    tensor: Tensor | None


class _HasAll(Exception):
    """Ends a replay at the last tensor that backward needs."""


class RepeatableCall:
    """Runs `forward` on the caller's own arguments once, and after that on copies of them."""

    def __init__(self, forward: Callable[..., Any], name: str, selective: bool) -> None:
        self._forward = forward
        self._name = name
        self._matmuls = KeptMatmuls() if selective else None
        self._saved: list[tuple[weakref.ref[_Slot], torch.Size, torch.dtype]] = []

    def run(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], offload: bool
    ) -> Any:
        self._arguments, inputs = Arguments.take(args, kwargs)
        self._surroundings = Surroundings(module, inputs)
        versions = [version_of(tensor) for tensor in inputs]
        host = HostInputs(inputs) if offload else None
        # An outer recomputed module, like any other hooks on saved tensors, gets the inputs too.
        hooks: Any = (host.pack, host.unpack) if host else current_saved_tensor_hooks()
        self._unpack_input: Callable[[Any], Tensor]
        pack, self._unpack_input = hooks or (
            _with_version,
            functools.partial(_if_unchanged, self._name),
        )
        self._inputs = [(pack(tensor), tensor.requires_grad) for tensor in inputs]
        matmuls = self._matmuls.record() if self._matmuls else _NOTHING
        self._is_told = may_be_told(self._surroundings.modules)
        flags = Flags(is_checkpointing=self._is_told)
        try:
            with saved_tensors_hooks(self._drop, self._fetch), matmuls, flags:
                output = self._forward(*args, **kwargs)
        finally:
            if host:
                host.finish()
        if host:
            host.note_output(output)
        for tensor, version in zip(inputs, versions, strict=True):
            if version_of(tensor) != version:
                raise ReplayError(
                    f"{self._name} changed its input of shape {tuple(tensor.shape)} in place, so "
                    "it can't be recomputed from it. Change a copy, or don't recompute this module."
                )
        return output

    def _drop(self, tensor: Tensor) -> _Slot:
        slot = _Slot()
        slot.tensor = None
        self._saved += ((weakref.ref(slot), tensor.shape, tensor.dtype),)
        return slot

    @keeps_briefly
    def _fetch(self, slot: Any) -> Tensor:
        if slot.tensor is None:
            self._replay()
        tensor, slot.tensor = slot.tensor, None
        return tensor

    def _replay(self) -> None:
        inputs = [
            self._unpack_input(packed).detach().requires_grad_(needs_grad)
            for packed, needs_grad in self._inputs
        ]
        args, kwargs = self._arguments.rebuild(inputs)
        saved, total, count = self._saved, len(self._saved), 0

        def fill(tensor: Tensor) -> Tensor:
            nonlocal count
            if count < total:
                reference, shape, dtype = saved[count]
                if tensor.shape != shape or tensor.dtype != dtype:
                    self._differs(
                        f"Saved tensor {count} had shape {list(shape)} in {dtype}, and now has "
                        f"shape {list(tensor.shape)} in {tensor.dtype}."
                    )
                tensor = tensor.detach()
                if (slot := reference()) is not None:
                    slot.tensor = tensor
                count += 1
            if count == total:
                raise _HasAll
            return tensor

        matmuls = self._matmuls.reuse() if self._matmuls else _NOTHING
        try:
            with (
                self._surroundings.as_they_were(),
                torch.enable_grad(),
                saved_tensors_hooks(fill, _same),
                matmuls,
                Flags(
                    is_checkpointing=False,
                    is_recomputing=self._is_told,
                    is_checkpointing_disabled=False,  # as in the first pass, for nested modules
                ),
            ):
                self._forward(*args, **kwargs)
        except _HasAll:
            return
        if count < total:
            self._differs(f"It saved {total} tensors, and now saves {count}.")

    def _differs(self, details: str) -> NoReturn:
        raise ReplayError(
            f"The replay of {self._name} differs from its forward pass. It probably depends on "
            "something that has changed since, such as a plain attribute, a global or Python's "
            f"random numbers. Pass that as an argument or keep it in a buffer.\n{details}"
        )


@keeps_briefly
def _same(tensor: Tensor) -> Tensor:
    return tensor


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _if_unchanged(name: str, packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if version_of(tensor) != version:
        raise ReplayError(
            f"The input of shape {tuple(tensor.shape)} that {name} must be recomputed from has "
            "been changed in place since its forward pass. Change a copy."
        )
    return tensor
