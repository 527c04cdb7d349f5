"""`mfu` and `fill` in the training log: how much of the devices' arithmetic is of use."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from fairseq.logging import metrics

from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.mfu import Matrix, matmul_rate, token_flops
from fsdp_mt.sharding.shard_layout import Layout

logger = logging.getLogger(__name__)

_LOOKED_UP = re.compile(r"\bembed_(tokens|positions)\.")
_ON_SOURCE = re.compile(r"^encoder\.|\bencoder_attn\.[kv]_proj\.")


class Utilization:
    def __init__(self) -> None:
        self._rate: float | None = None  # of all ranks' devices together

    @property
    def is_measured(self) -> bool:
        return self._rate is not None

    def measure(
        self, model: Any, layout: Layout, dtype: torch.dtype, device: torch.device, count: int
    ) -> None:
        """Switch `mfu` on, for a run on `count` devices like this one."""
        self._flops = token_flops(_matrices(model, layout))
        rate = matmul_rate(device, dtype)
        self._rate = rate * count
        logger.info("mfu is the share of %.1f TFLOP/s a device, measured in %s", rate / 1e12, dtype)

    def count(self, sample: Any, batch: PackedBatch | None) -> np.ndarray:
        """A micro-batch's FLOPs, real tokens and computed tokens. `sample` is still on the host."""
        if batch is not None:
            sizes = batch.real_tokens
            return np.array([self._flops_of(*sizes), sum(sizes), batch.computed_tokens])
        if self._rate is None or "ntokens" not in sample:
            return np.zeros(3)
        lengths = sample.get("net_input", {}).get("src_lengths")
        source = sample["ntokens"] if lengths is None else lengths.sum()
        return np.array([self._flops_of(int(source), int(sample["ntokens"])), 0, 0])

    def _flops_of(self, source: int, target: int) -> float:
        if self._rate is None:
            return 0.0
        return source * self._flops.source + target * self._flops.target

    def log(self, sums: np.ndarray) -> None:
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
