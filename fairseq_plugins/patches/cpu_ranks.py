"""The places where fairseq assumes that a rank has a GPU."""

from typing import Any

import torch
from fairseq import utils
from fairseq.distributed.utils import get_global_group

from fsdp_mt.distributed.collectives import all_gather_objects

_stock_clip_grad_norm = utils.clip_grad_norm_


def all_gather_list(data: Any, group: Any = None, max_size: int = 0) -> list[Any]:
    """fairseq's gathers Python objects through a CUDA buffer, whatever the ranks run on."""
    return all_gather_objects(utils.move_to_cpu(data), group or get_global_group())


def clip_grad_norm_(params: Any, max_norm: float, aggregate_norm_fn: Any = None) -> torch.Tensor:
    """fairseq's moves the norm to the GPU if there is one, where it can't scale CPU gradients."""
    params = [params] if isinstance(params, torch.Tensor) else list(params)

    def beside_gradients(norm: torch.Tensor) -> torch.Tensor:
        norm = aggregate_norm_fn(norm) if aggregate_norm_fn else norm
        return norm.cpu() if all(p is None or p.is_cpu for p in params) else norm

    return _stock_clip_grad_norm(params, max_norm, beside_gradients)


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """fairseq always names a GPU, which torch refuses for a module on the CPU."""

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        if not next(module.parameters()).is_cuda:
            options |= {"device_ids": None, "output_device": None}
        super().__init__(module, **options)
