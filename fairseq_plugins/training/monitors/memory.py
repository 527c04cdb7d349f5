"""The most memory that any rank has needed so far, with its data workers, for the log."""

import resource
import sys
from collections.abc import Sequence

import numpy as np
import torch
from fairseq.logging import metrics

from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.host.worker_memory import WorkerMemory

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_KEYS = ("host_gb", "gpu_gb")


class MemoryPeaks(Callback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._on_gpu = 0
        self._workers = WorkerMemory()

    def numbers_to_sum(self) -> Sequence[float]:
        """A row of bytes for each rank. Each fills only its own, so the sum gathers the table."""
        trainer = self._trainer
        if trainer.gpus:
            self._note_gpus()
        table = np.zeros((trainer.data_parallel_world_size, len(_KEYS)))
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        table[trainer.data_parallel_rank] = own + self._workers.note_update(), self._on_gpu
        return table.ravel().tolist()

    def receive_sums(self, sums: np.ndarray) -> None:
        peaks = (sums.reshape(-1, len(_KEYS)).max(axis=0) / 2**30).tolist()
        for key, peak in zip(_KEYS, peaks, strict=True):
            if peak:
                metrics.log_scalar(key, peak, weight=0, priority=1400, round=2)

    def _note_gpus(self) -> None:
        """Takes the fullest GPU's peak since the last update."""
        gpus = self._trainer.gpus
        # `max_memory_allocated` flattens and sorts some hundred figures to give this one.
        stats = map(torch.cuda.memory_stats_as_nested_dict, gpus)
        peak = max(each["allocated_bytes"]["all"]["peak"] for each in stats)
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        self._on_gpu = max(self._on_gpu, peak)
        free = self._trainer.cuda_env.total_memory_in_GB - peak / 2**30
        metrics.log_scalar("gb_free", free, priority=1500, round=1, weight=0)
