"""Tells a model's modules the number of updates, cheaply and without gathering their weights."""

from typing import Any

from fsdp_mt.modules import modules_in


def set_num_updates(root: Any, num_updates: int) -> None:
    """fairseq calls this for every batch. Its encoder's uses `apply`, in which FSDP gathers."""
    module: Any
    for module in modules_in(root)[1:]:
        # Asking the class avoids a module's slow search, and a wrapper answering for its module.
        method = getattr(type(module), "set_num_updates", None)
        if "set_num_updates" in module.__dict__ or method not in (None, set_num_updates):
            module.set_num_updates(num_updates)
