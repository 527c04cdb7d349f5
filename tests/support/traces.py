"""The lines that the logger `fsdp_mt.trace` writes."""

import contextlib
import logging
from unittest import mock

from fsdp_mt.sharding.runtime import trace


@contextlib.contextmanager
def tracing():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.multiple(trace, handlers=[handler], propagate=False):
        trace.setLevel(logging.DEBUG)
        yield lines
    trace.setLevel(logging.NOTSET)
