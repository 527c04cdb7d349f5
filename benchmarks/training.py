"""Training speed and memory, against transformers and stock fairseq: `make bench`.

The systems of a setting all stay alive, and take turns, update by update, on the same batches.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from benchmarks import transformers_peer, workload
from benchmarks.jobs import PAD, Job, Report, fairseq_train
from benchmarks.workload import DEVICE, DTYPE

US, STOCK = "fsdp-mt", "stock fairseq"
WARM_UP = 2


class Setting(NamedTuple):
    vocabulary: int
    recompute: bool
    has_stock: bool


SETTINGS = {
    "8k": Setting(8_000, recompute=True, has_stock=True),
    "8k-no-recomputation": Setting(8_000, recompute=False, has_stock=False),
    "128k": Setting(128_000, recompute=True, has_stock=False),
}


class Result(NamedTuple):
    setting: str
    system: str
    tokens_per_second: float
    our_speed: float  # over this system's
    gigabytes: float
    our_memory: float
    share_of_peak: float
    last_loss: float


def take_turns(
    setting: Setting, data: Path, args: argparse.Namespace
) -> dict[str, list[list[Report]]]:
    """For each system, each update's reports, one from each rank."""
    shared = (
        f"--no-save --max-tokens {args.tokens}",
        "--checkpoint-activations" * setting.recompute,
    )
    peer = (workload.vocabulary_size(data), setting.recompute, args.attention)
    precision = "--bf16" * (torch.bfloat16 == DTYPE)
    mains: dict[str, tuple[Any, ...]] = {
        US: (fairseq_train, workload.flags(data, workload.OURS, precision, *shared)),
        "transformers": (transformers_peer.train, *peer),
        STOCK: (fairseq_train, workload.flags(data, workload.STOCK, *shared)),
    }
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(args.ranks, *main))
            for name, main in mains.items()
            if name != STOCK or setting.has_stock
        }
        updates: dict[str, list[list[Report]]] = {name: [] for name in jobs}
        for _ in range(WARM_UP + args.updates):
            batches: list[dict[str, np.ndarray]] = []
            for name, job in jobs.items():
                updates[name].append(reports := job.update(batches))
                batches = batches or [report.batch for report in reports]
                np.testing.assert_equal([report.batch for report in reports], batches)
    return {name: reports[WARM_UP:] for name, reports in updates.items()}


def summarise(name: str, systems: dict[str, list[list[Report]]], peak: float) -> list[Result]:
    ours = systems[US]
    tokens = np.array([sum(_count(report, "target") for report in ranks) for ranks in ours])
    work = np.array([np.mean([_flops(SETTINGS[name], r) for r in ranks]) for ranks in ours])
    seconds = {
        system: np.array([max(report.seconds for report in ranks) for ranks in updates])
        for system, updates in systems.items()
    }
    memory = {s: max(r.peak_bytes for r in updates[-1]) / 1e9 for s, updates in systems.items()}
    return [
        Result(
            name,
            system,
            float(np.median(tokens / seconds[system])),
            float(np.median(seconds[system] / seconds[US])),
            memory[system],
            memory[US] / memory[system],
            float(np.median(work / seconds[system])) / peak,
            statistics.fmean(report.loss for report in updates[-1]),
        )
        for system, updates in systems.items()
    ]


def _count(report: Report, side: str) -> int:
    return int((report.batch[side] != PAD).sum())


def _flops(setting: Setting, report: Report) -> float:
    """Of the products with weights in one forward and one backward pass, without padding."""
    square, source, target = 512**2, _count(report, "source"), _count(report, "target")
    return 6 * (6 * 14 * square * (source + target) + 512 * setting.vocabulary * target)


def product_peak() -> float:
    """The best FLOP/s of large square products on one thread or GPU, in bf16 or fp32."""
    size = 8192 if DEVICE == "cuda" else 1024
    torch.set_num_threads(1)
    best = 0.0
    for dtype in (torch.bfloat16, torch.float32):
        matrix, end = torch.randn(size, size, device=DEVICE).to(dtype), time.perf_counter() + 1
        while (start := time.perf_counter()) < end:
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    labels = [f"{result.system}, {result.setting}" for result in results]
    colours = ["tab:blue" if result.system == US else "silver" for result in results]
    panels = [
        ("Target tokens/s", [result.tokens_per_second for result in results], "{:,.0f}"),
        ("Peak memory per rank (GB)", [result.gigabytes for result in results], "{:.2f}"),
    ]
    for axes, (title, values, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        axes.bar_label(axes.barh(labels, values, color=colours), fmt=form, padding=3)
        axes.set(title=title, xlim=(0, 1.15 * max(values)), ylim=(len(values) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_corpus_argument(parser)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--tokens", type=int, default=2048, help="the most in a rank's batch")
    parser.add_argument("--updates", type=int, default=7, help="timed, after the warm-up")
    fastest = "sdpa" if DEVICE == "cuda" else "eager"
    parser.add_argument("--attention", default=fastest, help="that of transformers: sdpa or eager")
    parser.add_argument("--plot", type=Path, default=Path("bench.png"))
    args = parser.parse_args()

    peak, results = product_peak(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.settings:
            print(f"Running {name}", flush=True)
            data = workload.prepare(args.multi30k, Path(scratch), SETTINGS[name].vocabulary)
            results += summarise(name, take_turns(SETTINGS[name], data, args), peak)

    titles = "Setting,System,Tokens/s,Our speed,GB a rank,Our memory,Share of peak,Last loss"
    formats = ("", "", ",.0f", ".2f", ".2f", ".2f", ".0%", ".2f")
    print(f"\n{args.ranks} ranks, with fsdp-mt and transformers in {DTYPE}.")
    print(f"The matrix-product peak is {peak / 1e9:,.0f} GFLOP/s a rank.\n")
    print(tabulate(results, titles.split(","), "github", formats))
    plot(results, args.plot)
    print(f"\nThe plot is in {args.plot}.")


if __name__ == "__main__":
    main()
