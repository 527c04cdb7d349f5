"""Walks over a model's modules fast enough to do so in every micro-batch."""

from typing import Any

from torch import nn

from fsdp_mt.torch_compat import own_children


def modules_in(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` without names and nested generators. A shared module comes repeatedly."""
    found = [root]
    for module in found:
        if children := own_children(module):
            found += [child for child in children.values() if child is not None]
    return found


class QuickModes:
    """For a module whose `train` is called for every batch. torch's writes to every child."""

    def train(self: Any, mode: bool = True) -> Any:
        modules = modules_in(self)
        methods = {kind.train for kind in {module.__class__ for module in modules}}
        is_plain = methods <= {nn.Module.train, QuickModes.train}
        if is_plain and {module.training for module in modules} == {mode}:
            return self
        return super().train(mode)  # type: ignore[misc]
