"""The least help with which stock fairseq and fairscale run FSDP on gloo ranks.

It patches torch, so it is only for processes that run nothing else.
"""

import collections
import functools
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp


class _NoStream:
    def wait_stream(self, other: Any) -> None: ...

    def synchronize(self) -> None: ...


@functools.cache
def apply() -> None:
    stream, setup_streams = _NoStream(), fsdp.FullyShardedDataParallel._setup_streams

    def with_streams(unit: Any) -> None:
        if unit._is_root and not unit._streams:
            unit._streams = collections.defaultdict(lambda: stream)
            setup_streams(unit)

    def reduce_scatter(part: torch.Tensor, stacked: torch.Tensor, group: Any) -> None:
        dist.reduce_scatter_single(part, stacked.view(-1), group=group)

    replacements = [
        (torch.cuda, "current_stream", lambda: stream),
        (torch.cuda, "stream", torch.cpu.stream),
        (torch.cuda, "synchronize", stream.synchronize),
        (torch.Tensor, "record_stream", lambda tensor, stream: None),
        (torch.Tensor, "cuda", lambda tensor: tensor),
        (dist, "_reduce_scatter_base", reduce_scatter),
        (fsdp, "_get_default_cuda_device", lambda module: torch.device("cpu")),
        (fsdp.FullyShardedDataParallel, "_setup_streams", with_streams),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
