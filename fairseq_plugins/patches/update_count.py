"""Tells an encoder's modules the number of updates, without gathering their weights."""

from typing import Any


def set_num_updates(encoder: Any, num_updates: int) -> None:
    """fairseq's goes through `apply`, in which FSDP gathers each layer, for every batch."""
    for module in encoder.modules():
        if module is not encoder and hasattr(module, "set_num_updates"):
            module.set_num_updates(num_updates)
