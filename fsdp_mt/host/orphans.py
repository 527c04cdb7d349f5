"""Ends a process whose parent has died."""

import os
import threading
import time

_POLL_SECONDS = 0.2


def end_with_parent(parent: int) -> None:
    """From now on, exit at once if `parent` is no longer this process's parent.

    Linux's own means, the parent-death signal, misses a parent that has died already. torch also
    sets it to SIGINT, which the background jobs of a script ignore.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
