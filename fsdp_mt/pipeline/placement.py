"""Puts each stage's modules on its device, and keeps the weights that stages share tied."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Tie(NamedTuple):
    original: nn.Parameter
    device: torch.device  # the original's
    copy: nn.Parameter


class Placement:
    """Moves modules to their stages' devices, where they fetch their own inputs from then on.

    A weight that several stages use belongs to the first. Each of the others computes with a copy,
    which only attribute access finds. So `parameters()` and `state_dict()` still show one tied
    weight, and optimizers, clipping and checkpoints need know nothing of the copies.

    Args:
        modules: those of each stage. None may be in two stages: see `with_same_weights`.
    """

    def __init__(
        self, modules: Sequence[Sequence[nn.Module]], devices: Sequence[torch.device]
    ) -> None:
        self.weights: list[list[nn.Parameter]] = []  # those that belong to each stage
        self.ties: list[_Tie] = []
        placed: dict[Tensor, tuple[nn.Parameter, torch.device]] = {}
        for stage, device in zip(modules, devices, strict=True):
            self._place(stage, device, placed)
            for module in stage:
                fetch = functools.partial(_fetch_inputs, device)
                module.register_forward_pre_hook(fetch, with_kwargs=True)

    def _place(
        self,
        modules: Sequence[nn.Module],
        device: torch.device,
        placed: dict[Tensor, tuple[nn.Parameter, torch.device]],
    ) -> None:
        here: dict[Tensor, nn.Parameter] = {}
        self.weights.append([])
        for module in nn.ModuleList(modules).modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if old not in here:
                    here[old] = nn.Parameter(old.detach().to(device, copy=True), old.requires_grad)
                    if old in placed:
                        self.ties.append(_Tie(*placed[old], here[old]))
                    else:
                        placed[old] = (here[old], device)
                        self.weights[-1].append(here[old])
                setattr(module, name, placed[old][0])
                if here[old] is not placed[old][0]:
                    vars(module)[name] = here[old]

    def sum_gradients(self) -> None:
        """Hand each copy's gradient over to its original."""
        for tie in self.ties:
            if tie.copy.grad is None:
                continue
            grad, tie.copy.grad = tie.copy.grad.to(tie.device), None
            tie.original.grad = grad if tie.original.grad is None else tie.original.grad.add_(grad)

    def drop_gradients(self) -> None:
        """Forget the copies' gradients, which no optimizer knows."""
        for tie in self.ties:
            tie.copy.grad = None

    @torch.no_grad()
    def refresh_copies(self) -> None:
        """Call this whenever the originals have changed."""
        for tie in self.ties:
            tie.copy.copy_(tie.original)


def with_same_weights(module: nn.Module) -> nn.Module:
    """A second module that is tied to this one, for another stage to call."""
    return copy.deepcopy(module, {id(param): param for param in module.parameters()})


def _fetch_inputs(
    device: torch.device, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Containers stay as they are: they are caches, which the module fills on its own device."""

    def fetch(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    return tuple(map(fetch, args)), {name: fetch(value) for name, value in kwargs.items()}
