"""Ends a rank whose torchrun has been killed, even if that was before the rank could look."""

import os

from _fsdp_mt_hook import FIRST_PARENT
from fsdp_mt.host.orphans import end_with_parent


def end_with_torchrun() -> None:
    """A rank would otherwise go on alone, or wait for long to meet the others through torchrun."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(FIRST_PARENT.get(os.getpid(), os.getppid()))
