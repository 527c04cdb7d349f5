"""Puts a module's forward pass under recomputation."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from fairscale.nn.checkpoint.checkpoint_activations import thread_local
from torch import nn

from fsdp_mt.checkpoint_activations.replay import RepeatableCall
from fsdp_mt.errors import OptionError
from fsdp_mt.torch_compat import never_compiled

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def checkpoint_wrapper(
    module: ModuleT,
    offload_to_cpu: bool = False,
    *,
    policy: Literal["all", "selective"] = "all",
    name: str | None = None,
) -> ModuleT:
    """Make `module` drop its activations after the forward pass, and recompute them in backward.

    The module is changed in place and returned, so its class and its state-dict keys stay. The
    replay sees the random state, autocast state, buffers and mutable arguments (such as a
    key/value cache) that the first pass saw, and changes none of them. A forward pass inside
    fairscale's `disable_checkpointing()` is not recomputed.

    Args:
        offload_to_cpu: keep the inputs, which the replay starts from, in host memory.
        policy: "all" recomputes everything; "selective" keeps the results of matmuls.
        name: what errors call the module. The default is its class's name.
    """
    if policy not in ("all", "selective"):
        raise OptionError(f"Unknown policy {policy!r}. Choose 'all' or 'selective'.")
    name = name or type(module).__name__
    if recomputation_of(module) is not None:
        raise OptionError(f"{name} is recomputed already. Call checkpoint_wrapper on it only once.")
    module.forward = Recomputation(module, offload_to_cpu, policy == "selective", name)
    return module


def recomputation_of(module: nn.Module) -> "Recomputation | None":
    """The settings that `checkpoint_wrapper` put on this very module, if any."""
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Recomputation) else None


class Recomputation:
    """Stands in for a module's `forward`. It is an object, so that copying and pickling work."""

    def __init__(self, module: nn.Module, offload: bool, selective: bool, name: str) -> None:
        self.module = module
        self.offload = offload
        self.selective = selective
        self.name = name
        self._own_forward: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that was replaced, under the name that `inspect.signature` follows."""
        return self._own_forward or type(self.module).forward.__get__(self.module)

    def remove(self) -> None:
        """Give the module its forward back."""
        if self._own_forward is None:
            del self.module.forward
        else:
            self.module.forward = self._own_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or thread_local.is_checkpointing_disabled:
            return self.__wrapped__(*args, **kwargs)
        return self._recomputed(args, kwargs)

    # A torch.compile around the module would reach the first pass, and not its replay.
    @never_compiled
    def _recomputed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = RepeatableCall(self.__wrapped__, self.name, self.selective)
        return call.run(self.module, args, kwargs, self.offload)
