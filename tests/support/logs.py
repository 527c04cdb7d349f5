"""Runs training inside a test's ranks, and hands back what fairseq logs."""

import collections
import contextlib
from unittest import mock

from tests.support.runs import train


def logged(command, held_bytes=None):
    """Every row of the log, by tag, with the exact figures of each update under "updates".

    Args:
        held_bytes: how much of a sharded model may stay gathered while it decodes.
    """
    from fairseq.logging.progress_bar import NoopProgressBar

    from fsdp_mt.sharding import lockstep

    rows = collections.defaultdict(list)

    def note(bar, stats, tag=None, step=None):
        rows[tag].append(dict(stats))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(NoopProgressBar, log=note, print=note))
        if held_bytes is not None:
            stack.enter_context(mock.patch.object(lockstep, "HELD_BYTES", held_bytes))
        rows["updates"] = train(command)
    return dict(rows)
