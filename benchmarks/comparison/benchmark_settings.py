"""What the training benchmarks run: the settings, and fsdp-mt's variants in each."""

import math
from typing import NamedTuple

from benchmarks.harness.sizes import BASE, BIG, DEEP, TINY, Size
from benchmarks.harness.workload import DEVICE


class Schedule(NamedTuple):
    warm_up: int  # untimed updates, in which graphs are captured and layers compiled
    turns: int
    updates_a_turn: int

    @property
    def updates(self) -> int:
        return self.warm_up + self.turns * self.updates_a_turn

    def timing(self, updates: int) -> "Schedule":
        return self._replace(turns=math.ceil(updates / self.updates_a_turn))


class Setting(NamedTuple):
    size: Size
    vocabulary: int
    tokens: int  # the most in a rank's micro-batch
    recompute: bool = True
    has_stock: bool = False
    offload: bool = False
    update_freq: int = 1
    schedule: Schedule = Schedule(10, 5, 6) if DEVICE == "cuda" else Schedule(2, 7, 1)

    def tiny(self) -> "Setting":
        """The same code at a size that a CPU runs in a moment."""
        return self._replace(size=TINY, vocabulary=8_000, tokens=256, schedule=Schedule(3, 2, 2))


_FEW = Schedule(2, 2, 2) if DEVICE == "cuda" else Schedule(1, 3, 1)

SETTINGS = {
    "8k": Setting(BASE, 8_000, 2048, has_stock=True),
    "8k-no-recomputation": Setting(BASE, 8_000, 2048, recompute=False),
    "128k": Setting(BASE, 128_000, 2048),
    "base": Setting(BASE, 8_000, 16_384, has_stock=True),
    "base-no-recomputation": Setting(BASE, 8_000, 16_384, recompute=False, has_stock=True),
    "big": Setting(BIG, 32_000, 16_384),
    "big-no-recomputation": Setting(BIG, 32_000, 16_384, recompute=False),
    "big-4096-no-recomputation": Setting(BIG, 32_000, 4096, recompute=False),
    "base-offload": Setting(BASE, 8_000, 512, offload=True, update_freq=4),
    "offload": Setting(DEEP, 8_000, 4096, offload=True, update_freq=4, schedule=_FEW),
}

# Flags with which fsdp-mt runs as a further system. Its plain run has `--keep-on-device none`.
# The two settings with compiled layers have one shape, so the second finds its kernels cached.
_GRAPH, _COMPILED = "--cuda-graph", "--cuda-graph --compile-layers"
VARIANTS: dict[str, tuple[str, ...]] = {
    "big": (_COMPILED,),
    "big-no-recomputation": (_GRAPH, _COMPILED),
    "big-4096-no-recomputation": (_GRAPH,),
    "base-offload": ("--keep-on-device whole",),
    "offload": ("--keep-on-device shards", "--keep-on-device whole"),
}
