"""One compilation for each function, which all its callers share."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method's module is one of its arguments, so layers of one kind share the kernels."""
    return torch.compile(function, fullgraph=True, dynamic=False)
