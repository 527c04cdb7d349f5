"""Walks over a model's modules fast enough to do so in every micro-batch."""

from torch import nn


def modules_in(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` without names and nested generators. A shared module comes repeatedly."""
    found = [root]
    for module in found:
        if children := module._modules:
            found += [child for child in children.values() if child is not None]
    return found


def is_in_mode(root: nn.Module, training: bool) -> bool:
    """Whether `root.train(training)` has nothing to do."""
    return {module.training for module in modules_in(root)} == {training}
