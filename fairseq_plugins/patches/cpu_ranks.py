"""The places where fairseq assumes that a rank has a GPU."""

from typing import Any

import torch
from fairseq import utils
from fairseq.distributed.utils import get_global_group

from fsdp_mt.sharding.collectives import all_gather_objects


def all_gather_list(data: Any, group: Any = None, max_size: int = 0) -> list[Any]:
    """fairseq's gathers Python objects through a CUDA buffer, whatever the ranks run on."""
    return all_gather_objects(utils.move_to_cpu(data), group or get_global_group())


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """fairseq always names a GPU, which torch refuses for a module on the CPU."""

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        if not next(module.parameters()).is_cuda:
            options |= {"device_ids": None, "output_device": None}
        super().__init__(module, **options)
