"""What fairscale's `is_checkpointing` and `is_recomputing` answer inside a recomputed module."""

from fairscale.nn.checkpoint.checkpoint_activations import thread_local
from torch import nn


class Flags:
    """Sets some of this thread's flags, for as long as the context lasts."""

    def __init__(self, **values: bool) -> None:
        self._values = values

    def __enter__(self) -> None:
        self._before = dict(vars(thread_local))
        vars(thread_local).update(self._values)

    def __exit__(self, *error: object) -> None:
        vars(thread_local).update(self._before)


def may_be_told(modules: list[nn.Module]) -> bool:
    """fairscale's SyncBatchNorm takes `is_checkpointing` to mean that no graph is being built."""
    return not [module for module in modules if "saved_for_2nd_fwd" in module.__dict__]
