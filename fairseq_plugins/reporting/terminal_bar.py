"""A run's progress bar, which stays below the log's lines on a terminal."""

import contextlib
import logging
import math
import os
import stat
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fairseq_plugins.training.monitors.time_left import Display, Progress

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {unit}"
_USUAL_SIZE = {"ncols": 79, "nrows": 24}


class _Bar(tqdm):
    """Without tqdm's thread and its lock between processes, since a rank forks its workers."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def is_on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def can_draw() -> bool:
    """A pipe's reader, such as `tee`, would print the log's lines into the middle of the bar."""
    try:
        output = os.fstat(sys.stdout.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return False
    is_piped = stat.S_ISFIFO(output) or stat.S_ISSOCK(output)
    return not is_piped and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def progress_bar() -> Iterator[Display]:
    """It appears with the first update, when the log's handlers have been set up."""
    bars: list[tqdm] = []
    first_of_epoch: dict[int, int] = {}

    def show(progress: Progress) -> None:
        if not bars:
            stack.enter_context(logging_redirect_tqdm([logging.root], _Bar))
            has_size = all(os.get_terminal_size(sys.stderr.fileno()))
            size = {"dynamic_ncols": True} if has_size else _USUAL_SIZE
            bars.append(
                stack.enter_context(_Bar(bar_format="{desc}", leave=False, miniters=0, **size))
            )
        bar, done, text = bars[0], progress.updates, f"update {progress.updates:,}"
        if progress.seconds_left < math.inf:
            text += f", {tqdm.format_interval(math.ceil(progress.seconds_left))} left"
        else:  # the bar is that of the epoch
            done -= first_of_epoch.setdefault(progress.epoch, done - 1)
        is_first = bar.total is None
        bar.bar_format, bar.desc, bar.unit = _FORMAT, f"epoch {progress.epoch}", text
        bar.total = done + progress.updates_left if progress.updates_left < math.inf else 0
        bar.n = bar.last_print_n = done
        if is_first:
            bar.refresh()
        else:
            bar.update(0)  # which draws ten times a second at most

    with contextlib.ExitStack() as stack:
        yield show
