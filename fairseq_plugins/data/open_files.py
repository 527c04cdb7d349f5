"""The limit on open files, which fairseq's loader reaches with a few hundred corpora."""

import contextlib
import logging
import math
import resource
from collections.abc import Iterator

logger = logging.getLogger(__name__)

FILES_OF_A_CORPUS = 4  # the mapped tokens and index of each side stay open
_FILES_OF_A_BATCH = 16  # each tensor that a data worker has made is a file in shared memory
_FILES_OF_A_PROCESS = 32  # logs, pipes, sockets and checkpoints
_ENOUGH = 2**20


def raise_file_limit() -> int:
    """Raise the soft limit as far as is allowed, and return it. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, most = (_ENOUGH if n == resource.RLIM_INFINITY else min(n, _ENOUGH) for n in (soft, hard))
    while most > soft:
        with contextlib.suppress(ValueError, OSError):  # a system may allow less than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            return most
        most //= 2
    return soft


def file_limit_problems(corpora: int, batches: int) -> Iterator[str]:
    """A sentence if the corpora can't be open together. If only the batches may not fit, a warning.

    Args:
        batches: the most that data workers may have made, and the process not yet used.
    """
    least = corpora * FILES_OF_A_CORPUS + _FILES_OF_A_PROCESS
    needed = 256 * math.ceil((least + batches * _FILES_OF_A_BATCH + 128) / 256)
    limit = raise_file_limit()
    remedy = f"Have the hard limit (`ulimit -Hn`) raised to {needed}."
    if limit < least:
        yield (
            f"The data's {corpora} corpora keep {corpora * FILES_OF_A_CORPUS} files open, but a "
            f"process may open only {limit}. {remedy}"
        )
    elif limit < least + batches * _FILES_OF_A_BATCH:
        logger.warning("The data and its workers may open more than %d files. %s", limit, remedy)
