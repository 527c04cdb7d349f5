"""Lets an operation know whether what it saves for the backward pass is short-lived."""

from collections.abc import Callable
from typing import Any, TypeVar

from fsdp_mt.torch_compat import current_saved_tensor_hooks

_Unpack = TypeVar("_Unpack", bound=Callable[..., Any])
_MARK = "keeps_briefly"


def keeps_briefly(unpack: _Unpack) -> _Unpack:
    """Marks the unpack hook of a recomputation, whose tensors last for one layer's backward."""
    setattr(unpack, _MARK, True)
    return unpack


def are_kept_briefly() -> bool:
    """Whether the tensors that autograd saves now go to such a hook."""
    hooks = current_saved_tensor_hooks()
    return hooks is not None and hasattr(hooks[1], _MARK)
