"""transformers' M2M100 at Transformer-base's size, on torch's `fully_shard` and fused AdamW."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import workload
from benchmarks.jobs import PAD, Turns


def train(turns: Turns, vocabulary: int, recompute: bool, attention: str) -> None:
    """Takes an update on each batch that it is sent."""
    from transformers import M2M100Config, M2M100ForConditionalGeneration

    device, dtype = workload.DEVICE, workload.DTYPE
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    options = {"vocab_size": vocabulary, "d_model": 512, "attn_implementation": attention}
    options |= {"dropout": workload.DROPOUT, "attention_dropout": workload.ATTENTION_DROPOUT}
    for side in ("encoder", "decoder"):
        sizes = {"layers": 6, "ffn_dim": 2048, "attention_heads": 8, "layerdrop": 0.0}
        options |= {f"{side}_{key}": value for key, value in sizes.items()}
    torch.manual_seed(1)
    model = M2M100ForConditionalGeneration(M2M100Config.from_dict(options)).train()
    for side in (model.model.encoder, model.model.decoder):
        side.embed_positions.to(dtype)  # a buffer, which `fully_shard` would leave in fp32
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for unit in (*model.model.encoder.layers, *model.model.decoder.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    optimizer = torch.optim.AdamW(model.parameters(), workload.LR, weight_decay=0, fused=True)

    while batch := turns.wait():
        source, previous, target = (torch.from_numpy(array).to(device) for array in batch.values())
        loss = F.cross_entropy(
            model(source, source.ne(PAD), previous, use_cache=False).logits.flatten(0, 1).float(),
            target.flatten(),
            ignore_index=PAD,
            label_smoothing=workload.SMOOTHING,
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), workload.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        turns.report(loss.item(), batch)
    dist.destroy_process_group()
