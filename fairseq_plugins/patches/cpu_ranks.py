"""The places where fairseq assumes that a rank has a GPU."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.distributed.utils import get_global_group


def all_gather_list(data: Any, group: Any = None, max_size: int = 0) -> list[Any]:
    """fairseq's gathers Python objects through a CUDA buffer, whatever the ranks run on."""
    group = group or get_global_group()
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, utils.move_to_cpu(data), group)
    return gathered


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """fairseq always names a GPU, which torch refuses for a module on the CPU."""

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        if not next(module.parameters()).is_cuda:
            options |= {"device_ids": None, "output_device": None}
        super().__init__(module, **options)
