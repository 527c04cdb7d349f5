"""The systems that are compared in a setting, and how each is started."""

import argparse
import math
import shlex
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.comparison.benchmark_settings import VARIANTS, Setting
from benchmarks.harness import workload
from benchmarks.harness.fairseq_ranks import serve_trainer
from benchmarks.harness.jobs import ROOT, Job
from benchmarks.harness.transformers_peer import PeerOptions, serve_peer
from benchmarks.harness.workload import DEVICE, DTYPE, PEER, US

STOCK = "stock fairseq"


class System(NamedTuple):
    name: str
    flags: str = ""
    checkout: Path = ROOT

    @classmethod
    def variant(cls, flags: str) -> "System":
        return cls(f"{US} {flags}".strip(), flags)

    def start(self, setting: Setting, data: Path, args: argparse.Namespace) -> Job:
        if self.name == PEER:
            shape = (setting.size, workload.vocabulary_size(data), DTYPE, args.attention)
            options = PeerOptions(*shape, setting.recompute, setting.offload)
            return Job(args.ranks, serve_peer, options, timeout=args.timeout)
        flags = workload.flags(data, self._components(), _flags(setting), self.flags)
        run = (serve_trainer, flags, setting.schedule.updates)
        return Job(args.ranks, *run, checkout=self.checkout, timeout=args.timeout)

    def _components(self) -> str:
        if self.name == STOCK:
            return workload.STOCK
        user_dir = shlex.quote(str(self.checkout / "fairseq_plugins"))
        return f"{workload.OURS} --user-dir {user_dir}" + " --bf16" * (torch.bfloat16 == DTYPE)


def _flags(setting: Setting) -> str:
    return (
        f"--no-save {setting.size.flags()} --max-tokens {setting.tokens} "
        f"--update-freq {setting.update_freq}"
        + " --checkpoint-activations" * setting.recompute
        + " --cpu-offload --optimizer cpu_adam" * setting.offload
    )


def systems_of(name: str, setting: Setting, args: argparse.Namespace) -> list[System]:
    """fsdp-mt comes first, as the others are measured against it."""
    systems = [System(US), System(PEER)]
    if setting.has_stock and not args.no_stock:
        systems.append(System(STOCK))
    variants = VARIANTS.get(name, ()) if args.variants is None else args.variants
    systems += [System.variant(flags) for flags in dict.fromkeys(variants) if flags.strip()]
    if args.against:
        systems.append(System(f"{US} in {args.against.name}", checkout=args.against))
    return systems


def add_system_arguments(parser: argparse.ArgumentParser, ranks: int) -> None:
    parser.add_argument("--ranks", type=int, default=ranks)
    parser.add_argument(
        "--variant",
        dest="variants",
        action="append",
        metavar="FLAGS",
        help="fsdp-mt with more flags as a further system, as in --variant='--row-width 128'. "
        "Repeatable. It replaces the setting's own variants, so --variant= runs none",
    )
    parser.add_argument(
        "--against", metavar="CHECKOUT", type=_checkout, help="another fsdp-mt as a further system"
    )
    parser.add_argument("--no-stock", action="store_true", help="leaves out stock fairseq")
    fastest = "sdpa" if DEVICE == "cuda" else "eager"
    parser.add_argument("--attention", default=fastest, help="that of transformers: sdpa or eager")
    parser.add_argument(
        "--timeout",
        type=float,
        default=180 if DEVICE == "cuda" else math.inf,
        help="seconds after which a start, a warm-up or a turn counts as stalled",
    )
    parser.add_argument(
        "--host-gb", type=float, help="memory for all jobs beside a GPU (default: what is free)"
    )


def _checkout(text: str) -> Path:
    path = Path(text).resolve()
    if not (path / "fairseq_plugins").is_dir():
        raise argparse.ArgumentTypeError(f"{path} has no fairseq_plugins, so it is no checkout")
    return path
