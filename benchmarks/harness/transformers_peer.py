"""transformers' M2M100 on torch's `fully_shard` and fused AdamW, as a job's rank."""

import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from benchmarks.harness import workload
from benchmarks.harness.jobs import serve
from benchmarks.harness.sizes import Size
from benchmarks.harness.trainees import PAD, Batch
from benchmarks.harness.workload import DEVICE


class PeerOptions(NamedTuple):
    size: Size
    vocabulary: int
    dtype: torch.dtype
    attention: str
    recompute: bool = True
    offload: bool = False
    attention_dropout: float = workload.ATTENTION_DROPOUT


class _MicroBatch(NamedTuple):
    tensors: list[torch.Tensor]
    share: float  # of the update's target tokens


class PeerTrainee:
    def __init__(self, options: PeerOptions) -> None:
        self._model = _sharded(build_model(options), options)
        self._params = list(self._model.parameters())
        self._optimizer = torch.optim.AdamW(self._params, workload.LR, weight_decay=0, fused=True)
        self._upcoming: Iterator[list[_MicroBatch]] = iter([])

    def feed(self, updates: list[list[Batch]]) -> None:
        self._upcoming = iter([_finished(batches) for batches in updates])

    def update(self) -> list[torch.Tensor]:
        losses = [self._accumulate(batch) for batch in next(self._upcoming)]
        torch.nn.utils.clip_grad_norm_(self._params, workload.CLIP)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return losses

    def _accumulate(self, batch: _MicroBatch) -> torch.Tensor:
        source, previous, target = (each.to(DEVICE, non_blocking=True) for each in batch.tensors)
        # One expression, so that no name keeps the logits alive during backward.
        loss = F.cross_entropy(
            self._model(source, source.ne(PAD), previous, use_cache=False)
            .logits.flatten(0, 1)
            .float(),
            target.flatten(),
            ignore_index=PAD,
            label_smoothing=workload.SMOOTHING,
        )
        if batch.share != 1:
            loss = loss * batch.share
        loss.backward()
        return loss.detach()

    def nats(self, result: list[torch.Tensor]) -> float:
        return sum(map(float, result))

    def micro_batch_methods(self) -> list[tuple[Any, str]]:
        return [(self, "_accumulate")]


def _finished(batches: list[Batch]) -> list[_MicroBatch]:
    counts = [int((batch.target != PAD).sum()) for batch in batches]
    finished = []
    for batch, count in zip(batches, counts, strict=True):
        tensors = [torch.from_numpy(array) for array in batch]
        if DEVICE == "cuda":
            tensors = [tensor.pin_memory() for tensor in tensors]
        finished.append(_MicroBatch(tensors, count / sum(counts)))
    return finished


def build_model(options: PeerOptions) -> Any:
    from transformers import M2M100Config, M2M100ForConditionalGeneration

    size = options.size
    config: dict[str, Any] = {"vocab_size": options.vocabulary, "d_model": size.embed}
    config |= {"dropout": workload.DROPOUT, "attention_dropout": options.attention_dropout}
    config |= {"attn_implementation": options.attention}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": size.layers, f"{side}_ffn_dim": size.ffn}
        config |= {f"{side}_attention_heads": size.heads, f"{side}_layerdrop": 0.0}
    torch.manual_seed(1)
    model = M2M100ForConditionalGeneration(M2M100Config.from_dict(config)).train()
    for stack in (model.model.encoder, model.model.decoder):
        stack.embed_positions.to(options.dtype)  # a buffer, which `fully_shard` would leave in fp32
    if options.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _sharded(model: Any, options: PeerOptions) -> Any:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(options.dtype)
    offload = CPUOffloadPolicy(pin_memory=DEVICE == "cuda") if options.offload else OffloadPolicy()
    for unit in (*model.model.encoder.layers, *model.model.decoder.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)
    return model


def serve_peer(line: Connection, options: PeerOptions) -> None:
    """A rank that answers functions of its `PeerTrainee`. The first must feed it."""
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ["WORLD_SIZE"])))
    # The norm of offloaded gradients is reduced on the host, which NCCL can't do.
    on_gpu = "cpu:gloo,cuda:nccl" if options.offload else "nccl"
    dist.init_process_group(on_gpu if DEVICE == "cuda" else "gloo")
    serve(line, PeerTrainee(options))
    dist.destroy_process_group()
