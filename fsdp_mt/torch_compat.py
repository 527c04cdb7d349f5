"""Every use of a private name of torch, so that a new release of it is checked in one place.

Aliases and `attrgetter` add no Python call, which matters in what runs for every layer.
`torch.compile` can't trace an `attrgetter`, so a compiled layer must not call one.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_any_only as tree_any_only
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_ModuleClass = TypeVar("_ModuleClass", bound=type[nn.Module])

# Tensors

# A counter that each in-place change of the tensor raises.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# The tensor that this one is a view of.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
# Takes a subclass and a shape. The instance's operations go to its `__torch_dispatch__`.
tensor_without_data = Tensor._make_wrapper_subclass


def offset_in_file(storage: torch.UntypedStorage) -> int | None:
    """Where the bytes are of a storage that `torch.load` has put on the meta device."""
    return getattr(storage, "_checkpoint_offset", None)


# Modules. These four give a module's own containers: no copies, and nothing of its descendants.

own_children: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
transient_buffer_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def quick_children(*names: str) -> Callable[[_ModuleClass], _ModuleClass]:
    """A class decorator that makes these children of a module quick to look up.

    torch finds a child only after Python's own search has failed, which is slow.
    """

    def child(name: str) -> property:
        def get(module: nn.Module) -> nn.Module | None:
            if name not in module._modules:
                raise AttributeError(name)
            return module._modules[name]

        return property(get)

    def decorate(module_class: _ModuleClass) -> _ModuleClass:
        for name in names:
            setattr(module_class, name, child(name))
        return module_class

    return decorate


def set_own_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    vars(module)["_buffers"] = buffers


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


# Autograd

# The number of the backward pass that is running, or -1 outside of one.
backward_pass = torch._C._current_graph_task_id
# Takes a function, which runs when that pass is done, unless the pass raises.
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback
# The pack and unpack functions of the innermost `saved_tensors_hooks`, or None.
current_saved_tensor_hooks = functools.partial(
    torch._C._autograd._top_saved_tensors_default_hooks, False
)

# Kernels and the compiler

foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
fused_adamw_ = torch._fused_adamw_
# oneDNN's linear layer, which adds the bias in the same pass. None in a torch built without it.
onednn_linear: Any = (
    torch.ops.mkldnn._linear_pointwise if torch.backends.mkldnn.is_available() else None
)
# Takes a weight and None, and copies the weight into the layout that `onednn_linear` reads fastest.
onednn_layout: Any = torch.ops.mkldnn._reorder_linear_weight if onednn_linear else None
# A view whose version counter is not that of its base.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
cpu_has_bf16_units = torch.cpu._is_avx512_bf16_supported
# A decorator like `torch.compiler.disable`, which doesn't import the compiler until the first call.
never_compiled = torch._disable_dynamo


# Data


def end_workers_of(batches: Any) -> None:
    """Those of a DataLoader's iterator, which otherwise last until it is collected."""
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()


# Process groups


def timeout_of(group: Any) -> timedelta:
    return group._get_backend(group._device_types[0]).options._timeout
