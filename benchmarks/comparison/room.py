"""How many systems fit side by side on a GPU and its host. The estimates are rough, and high."""

import re
from pathlib import Path

import torch

from benchmarks.comparison.benchmark_settings import Setting

_USABLE = 0.88
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes(setting: Setting, ranks: int) -> float:
    """Of one system. Offload holds 18 bytes a weight, and torch rounds pinned blocks up."""
    weights = setting.size.weights(setting.vocabulary)
    return 3e9 * ranks + (26 if setting.offload else 4 * ranks) * weights


def device_bytes(setting: Setting) -> float:
    """Of a rank, on average: transformers holds all logits, and a graph has a pool of its own."""
    size = setting.size
    activations = 2 * size.layers * size.embed * (14 if setting.recompute else 56)
    state = (6 if setting.offload else 18) * size.weights(setting.vocabulary)
    return state + setting.tokens * (16 * setting.vocabulary + activations)


def host_room(gigabytes: float | None) -> float:
    if gigabytes:
        return _USABLE * gigabytes * 1e9
    free = re.findall(r"Mem(?:Available|Free):\s*(\d+)", Path("/proc/meminfo").read_text())
    limits = [Path(path).read_text().strip() for path in _LIMITS if Path(path).exists()]
    return _USABLE * min([1024 * max(map(int, free)), *map(int, filter(str.isdigit, limits))])


def device_room() -> float:
    return _USABLE * torch.cuda.get_device_properties(0).total_memory
