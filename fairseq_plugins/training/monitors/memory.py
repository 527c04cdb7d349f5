"""The most memory that any rank has needed so far, with its data workers, for the log."""

import resource
import sys
from collections.abc import Sequence

import numpy as np
import torch
from fairseq.logging import metrics

from fsdp_mt.host.worker_memory import WorkerMemory

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class MemoryPeaks:
    def __init__(self) -> None:
        self._on_gpu = 0
        self._workers = WorkerMemory()

    def note_gpus(self, gpus: Sequence[torch.device]) -> int:
        """The fullest GPU's peak since the last call, in bytes."""
        # `max_memory_allocated` flattens and sorts some hundred figures to give this one.
        stats = map(torch.cuda.memory_stats_as_nested_dict, gpus)
        peak = max(each["allocated_bytes"]["all"]["peak"] for each in stats)
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        self._on_gpu = max(self._on_gpu, peak)
        return peak

    def table(self, rank: int, ranks: int) -> np.ndarray:
        """Bytes on the host and the GPU, (ranks, 2), in this rank's row only.

        So the sum that the ranks take of their logs anyway gathers the table.
        """
        table = np.zeros((ranks, 2))
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        table[rank] = own + self._workers.note_update(), self._on_gpu
        return table

    @staticmethod
    def log(table: np.ndarray) -> None:
        peaks = (table.max(axis=0) / 2**30).tolist()
        for key, peak in zip(("host_gb", "gpu_gb"), peaks, strict=True):
            if peak:
                metrics.log_scalar(key, peak, weight=0, priority=1400, round=2)
