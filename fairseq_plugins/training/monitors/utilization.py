"""`mfu` and `fill` in the training log: how much of the devices' arithmetic is of use."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.logging import metrics

from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.mfu import Matrix, matmul_rate, token_flops
from fsdp_mt.sharding.shard_layout import Layout

logger = logging.getLogger(__name__)

_LOOKED_UP = re.compile(r"\bembed_(tokens|positions)\.")
_ON_SOURCE = re.compile(r"^encoder\.|\bencoder_attn\.[kv]_proj\.")


class Utilization(Callback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._rate: float | None = None  # of all ranks' devices together
        self._work = np.zeros(3)  # the update's FLOPs, real tokens and computed tokens

    def before_epoch(self) -> None:
        gpus = self._trainer.gpus
        if gpus and self._rate is None:
            self.measure(gpus[0], self._trainer.data_parallel_world_size * len(gpus))
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(gpus[0])

    def measure(self, device: torch.device, count: int) -> None:
        """Switch `mfu` on, for a run on `count` devices like this one."""
        trainer, dtype = self._trainer, self._trainer.settings.step.dtype
        self._flops = token_flops(_matrices(trainer.get_model(), trainer.layout))
        rate = matmul_rate(device, dtype)
        self._rate = rate * count
        logger.info("mfu is the share of %.1f TFLOP/s a device, measured in %s", rate / 1e12, dtype)

    def before_update(self) -> None:
        self._work[:] = 0

    def after_micro_batch(self, sample: Any, batch: PackedBatch | None) -> None:
        if batch is not None:
            sizes = batch.lengths.sum(axis=1).tolist()
            self._work += self._flops_of(*sizes), sum(sizes), batch.computed_tokens
        elif self._rate is not None and "ntokens" in sample:
            lengths = sample.get("net_input", {}).get("src_lengths")
            source = sample["ntokens"] if lengths is None else lengths.sum()
            self._work[0] += self._flops_of(int(source), int(sample["ntokens"]))

    def _flops_of(self, source: int, target: int) -> float:
        if self._rate is None:
            return 0.0
        return source * self._flops.source + target * self._flops.target

    def numbers_to_sum(self) -> Sequence[float]:
        return self._work.tolist()

    def receive_sums(self, sums: np.ndarray) -> None:
        flops, real, computed = sums.tolist()
        if self._rate and flops:
            # The seconds that the devices would need at their best, for each one that passes.
            metrics.log_speed("mfu", flops / self._rate, priority=95, round=3)
        if computed:
            metrics.log_scalar("fill", real / computed, computed, priority=195, round=3)


def _matrices(model: Any, layout: Layout) -> Iterator[Matrix]:
    """A tied embedding counts under its name as the output projection."""
    for name, entry in layout.entries.items():
        if len(entry.shape) > 1 and not _LOOKED_UP.search(name):
            stack, _, rest = name.partition(".")
            layers = getattr(getattr(model, stack, None), "layers", None)
            dropped = getattr(layers, "p", 0.0) if rest.startswith("layers.") else 0.0
            on_source = bool(_ON_SOURCE.search(name))
            yield Matrix(entry.shape.numel(), on_source, entry.local.requires_grad, 1 - dropped)
