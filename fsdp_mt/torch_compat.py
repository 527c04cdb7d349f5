"""Every use of a private name of torch, so that a new release of it is checked in one place."""

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_unflatten", "version_of"]


def version_of(tensor: Tensor) -> int:
    """A counter that each in-place change of the tensor raises."""
    return tensor._version
