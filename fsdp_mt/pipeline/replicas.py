"""Joins the gradients of pipelines that run side by side, one on each rank."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_mt.distributed import collectives

_BUCKET = 2**24  # elements


def average_gradients(
    weights: Sequence[Sequence[nn.Parameter]], group: Any, device: torch.device
) -> None:
    """Average each stage's gradients over the ranks, in fp32.

    They all go through `device`, because from torch 2.16 on an NCCL group serves only one GPU.

    The same weights must have a gradient on every rank. torch's DistributedDataParallel can't do
    this: it expects one gradient in each backward pass, and recomputed micro-batches give several.
    """
    if group.size() == 1:
        return
    for stage in weights:
        for grads in _buckets([weight.grad for weight in stage if weight.grad is not None]):
            flat = torch.cat([grad.flatten() for grad in grads]).to(device).float()
            collectives.all_reduce(flat, group).div_(group.size())
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(mean.view(grad.shape))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
