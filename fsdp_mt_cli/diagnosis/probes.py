"""The checks that need torch. As a program, it runs one: NAME FOLDER RANK."""

import importlib
import importlib.util
import json
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_mt.devices import multiplies_natively
from fsdp_mt_cli.diagnosis.finding import Finding

_BUILD_APEX = "Run `pip uninstall apex`. It is optional; to have it, build github.com/NVIDIA/apex "


def devices() -> Iterator[Finding]:
    is_native = multiplies_natively("cpu", torch.bfloat16)
    bf16 = "bf16 is native" if is_native else "bf16 runs on fp32 kernels, and is no faster"
    yield Finding("cpu", f"torch uses {torch.get_num_threads()} of {os.cpu_count()} cores; {bf16}")
    if not torch.cuda.is_available():
        yield _why_no_gpu()
        return
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        torch.ones(1, device=f"cuda:{number}").sum().item()  # a build may lack kernels for it
        bf16 = "bf16 is native" if gpu.major >= 8 else "no bf16, so use --fp16"
        yield Finding(f"cuda:{number}", f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB; {bf16}")


def _why_no_gpu() -> Finding:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Finding("cuda", "CUDA_VISIBLE_DEVICES hides all GPUs, so ranks run on the CPU")
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        return Finding("cuda", "there is no GPU, so ranks run on the CPU")
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return Finding(
        "cuda",
        f"this machine has a GPU, but torch, which is built {build}, can't use it",
        "Install a build of torch for the CUDA version that nvidia-smi shows, or an older one.",
    )


def apex() -> Iterator[Finding]:
    spec = importlib.util.find_spec("apex")
    if spec is None or spec.origin is None:  # a mere folder of that name has no origin
        yield Finding("apex", "absent, so torch's fused kernels are used")
    elif not Path(spec.origin).with_name("multi_tensor_apply").is_dir():
        text = f"{spec.origin} is not NVIDIA's apex; PyPI's package of that name is a web toolkit"
        yield Finding("apex", text, f"{_BUILD_APEX}from source.")
    else:
        try:
            importlib.import_module("fused_layer_norm_cuda")
            _ = importlib.import_module("amp_C").multi_tensor_adam_capturable
        except (ImportError, AttributeError) as error:
            text = f"NVIDIA's, but its CUDA extensions are missing or outdated: {error}"
            yield Finding("apex", text, f"{_BUILD_APEX}with its C++ and CUDA extensions.")
        else:
            yield Finding("apex", "NVIDIA's, so GPUs use its layer norm, Adam and gradient norm")


def plugin() -> Iterator[Finding]:
    module = importlib.import_module("fairseq_plugins")
    yield Finding("plugin", f"imports, with fairseq and fairscale, from {module.__path__[0]}")


def collective(backend: str, folder: Path, rank: int) -> Iterator[Finding]:
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", name)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=2)
    values = torch.full((1024,), rank + 1.0, device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(values)
    if not values.eq(3).all():
        raise RuntimeError(f"An all-reduce of 1 and 2 gave {values.unique().tolist()}.")
    dist.destroy_process_group()
    yield Finding(backend, "two ranks on this machine agree on an all-reduce")


def main(name: str, folder: Path, rank: int) -> None:
    alone = {"devices": devices, "apex": apex, "plugin": plugin}
    findings = list(alone[name]() if name in alone else collective(name, folder, rank))
    (folder / f"{rank}.json").write_text(json.dumps(findings))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
