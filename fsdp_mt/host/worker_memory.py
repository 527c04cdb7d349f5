"""The memory that a rank's data workers add to its own."""

import logging
import multiprocessing
import os
from collections.abc import Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 128  # between readings, in updates


class WorkerMemory:
    """A reading walks all of a rank's pages, so they are taken ever more rarely."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._peak = 0
        self._most_workers = 0
        self._updates = 0  # since there were first that many workers
        self._is_readable = True

    def note_update(self) -> int:
        """Returns the most bytes that the workers have added so far."""
        workers = multiprocessing.active_children()
        if len(workers) > self._most_workers:
            self._most_workers, self._updates = len(workers), 0
        self._updates += 1
        is_due = self._updates.bit_count() == 1 or self._updates % _LONGEST_PAUSE == 0
        if workers and is_due and self._is_readable:
            self._peak = max(self._peak, self._added([worker.pid for worker in workers]))
        return self._peak

    def _added(self, workers: Sequence[int | None]) -> int:
        """Each page counts once, and not at all if the rank has it too."""
        own = self._sizes(os.getpid())
        if "Pss_Anon" not in own:
            logger.warning("host_gb leaves out the data workers, as this system can't size them.")
            self._is_readable = False
            return 0
        theirs = sum(self._sizes(pid).get("Pss_Anon", 0) for pid in workers)
        return theirs + own["Pss_Anon"] - own["Anonymous"]

    def _sizes(self, pid: int | None) -> dict[str, int]:
        try:
            lines = (self._proc / f"{pid}/smaps_rollup").read_text().splitlines()
        except OSError:  # a worker may just have ended
            return {}
        fields = (line.split() for line in lines if line.endswith(" kB"))
        return {name.rstrip(":"): int(size) * 1024 for name, size, _ in fields}
