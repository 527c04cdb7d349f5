"""Hands `--trust-checkpoint` to the places where fairseq opens a checkpoint without a config."""

import functools

from fairseq import checkpoint_utils, tasks

from fairseq_plugins.adapters.replacing import replace


def bind_trust(trust: bool) -> None:
    """Our patches of these two take `trust`, which fairseq's callers know nothing of."""
    for owner, name in ((checkpoint_utils, "load_checkpoint_to_cpu"), (tasks, "setup_task")):
        loader = getattr(owner, name)
        if getattr(loader, "keywords", {}).get("trust", False) != trust:
            replace(owner, name, functools.partial(loader, trust=trust))
