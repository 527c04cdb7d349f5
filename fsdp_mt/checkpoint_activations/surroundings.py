"""What a forward pass reads besides its arguments, and what a replay must so find as it was."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_mt.modules import modules_in
from fsdp_mt.torch_compat import own_buffers, set_own_buffers


class Surroundings:
    """The random generators, autocast, and the buffers and modes of a module and its children."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._devices = {x.device for x in inputs if not (x.is_cpu or x.is_meta)}
        if not inputs and torch.cuda.is_initialized():
            self._devices.add(torch.device("cuda", torch.cuda.current_device()))
        self._random = self._random_states()
        self._autocast = self._autocast_settings()
        self.modules = modules_in(module)
        self._states = [
            (child, child.training, _clone(own_buffers(child)) if own_buffers(child) else {})
            for child in self.modules
        ]

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Afterwards all is as it is now."""
        changed = [
            (child, training, buffers)
            for child, training, buffers in self._states
            if buffers or own_buffers(child) or child.training != training
        ]
        present = [(child, child.training, own_buffers(child)) for child, _, _ in changed]
        random = self._random_states()
        try:
            for child, training, buffers in changed:
                vars(child)["training"] = training
                set_own_buffers(child, _clone(buffers))
            self._set_random_states(self._random)
            with contextlib.ExitStack() as stack:
                for then, now in zip(self._autocast, self._autocast_settings(), strict=True):
                    if then != now:
                        stack.enter_context(torch.autocast(*then))
                yield
        finally:
            self._set_random_states(random)
            for child, training, buffers in present:
                vars(child)["training"] = training
                set_own_buffers(child, buffers)

    def _random_states(self) -> list[Tensor]:
        return [torch.default_generator.get_state()] + [
            torch.get_device_module(device).get_rng_state(device) for device in self._devices
        ]

    def _set_random_states(self, states: list[Tensor]) -> None:
        torch.default_generator.set_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def _autocast_settings(self) -> list[tuple[Any, ...]]:
        """The arguments of `torch.autocast`, for each kind of device."""
        caches = torch.is_autocast_cache_enabled()
        return [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), caches)
            for kind in ["cpu", *[device.type for device in self._devices]]
        ]


def _clone(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if value is None else value.clone() for name, value in buffers.items()}
