"""The most memory that any rank has needed so far, for the log."""

import resource
import sys

import torch
from fairseq.logging import metrics

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class MemoryPeaks:
    def __init__(self) -> None:
        self._on_gpu = 0

    def note_gpu(self) -> int:
        """The GPU's peak since the last call, in bytes."""
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self._on_gpu = max(self._on_gpu, peak)
        return peak

    def table(self, rank: int, ranks: int, has_gpu: bool) -> torch.Tensor:
        """Bytes on the host and the GPU, (ranks, 2), in this rank's row only.

        So the sum that the ranks take of their logs anyway gathers the table.
        """
        table = torch.zeros(ranks, 2, dtype=torch.float64)
        table[rank, 0] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        if has_gpu:
            table[rank, 1] = max(self._on_gpu, torch.cuda.max_memory_allocated())
        return table

    @staticmethod
    def log(table: torch.Tensor) -> None:
        peaks = (table.amax(dim=0) / 2**30).tolist()
        for key, peak in zip(("host_gb", "gpu_gb"), peaks, strict=True):
            if peak:
                metrics.log_scalar(key, peak, weight=0, priority=1400, round=2)
