"""One call of a module, held so that the backward pass can make it again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from fsdp_mt.checkpoint_activations.selective import KeptProducts
from fsdp_mt.errors import ReplayError
from fsdp_mt.snapshot import Snapshot


class RepeatableCall:
    """Runs `forward` on the caller's own arguments once, and after that on copies of them.

    torch's checkpoint restores the random and autocast states. This adds everything else that a
    forward pass may read and then change.
    """

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], name: str, selective: bool
    ) -> None:
        self._forward = forward
        self._name = name
        self._module_state = _ModuleState(module)
        self._products = KeptProducts() if selective else None
        self._first_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Note the arguments, and return the tensors in them, which the checkpoint must save."""
        self._first_arguments = (args, kwargs)
        self._arguments, tensors = Snapshot.take(self._first_arguments)
        return tensors

    def __call__(self, *tensors: torch.Tensor) -> Any:
        products = self._products
        if self._first_arguments is not None:
            # Holding on to the arguments would keep offloaded inputs on the device.
            (args, kwargs), self._first_arguments = self._first_arguments, None
            with _name_mismatches(self._name), products.record() if products else _NOTHING:
                return self._forward(*args, **kwargs)
        args, kwargs = self._arguments.rebuild(tensors)
        with self._module_state.as_it_was(), products.reuse() if products else _NOTHING:
            return self._forward(*args, **kwargs)


_NOTHING = contextlib.nullcontext()


class _ModuleState:
    """The buffers and train/eval modes of a module and its children."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = [
            (child, child.training, _clone(child._buffers)) for child in module.modules()
        ]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        present = [(child, child.training, child._buffers) for child, _, _ in self._saved]
        try:
            for child, training, buffers in self._saved:
                vars(child).update(training=training, _buffers=_clone(buffers))
            yield
        finally:
            for child, training, buffers in present:
                vars(child).update(training=training, _buffers=buffers)


def _clone(buffers: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    return {name: None if value is None else value.clone() for name, value in buffers.items()}


def _name_mismatches(name: str) -> saved_tensors_hooks:
    """The checkpoint's own hooks, but with errors that say which module is at fault."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def unpack_or_explain(packed: Any) -> torch.Tensor:
        try:
            return unpack(packed)
        except CheckpointError as error:
            details = str(error).split("\n", 1)[-1].split("Tip:")[0].strip(" .\n")
            raise ReplayError(
                f"The replay of {name} differs from its forward pass. It probably depends on "
                "something that has changed since, such as a plain attribute, a global or "
                "Python's random numbers. Pass that as an argument or keep it in a buffer."
                f"\n{details}"
            ) from error

    return saved_tensors_hooks(pack, unpack_or_explain)
