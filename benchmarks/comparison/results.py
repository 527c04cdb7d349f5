"""The figures of finished heats, as a table and as a plot."""

import functools
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.comparison.heats import Heat
from benchmarks.harness.workload import DEVICE, DTYPE, US


class Result(NamedTuple):
    setting: str
    system: str
    tokens_per_second: float
    our_speed: float | None  # over this system's; None if fsdp-mt has failed
    gigabytes: float
    our_memory: float | None
    mfu: float
    last_loss: float


@functools.cache
def matmul_peak() -> float:
    """The best FLOP/s of large square matmuls on one thread or GPU, in bf16 or fp32."""
    size = 8192 if DEVICE == "cuda" else 1024
    torch.set_num_threads(1)
    best = 0.0
    for dtype in (torch.bfloat16, torch.float32):
        matrix = torch.randn(size, size, device=DEVICE).to(dtype)
        (matrix @ matrix)[0, 0].item()  # loading the kernels can take all of the second
        end = time.perf_counter() + 1
        while (start := time.perf_counter()) < end:
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - start))
    del matrix
    torch.cuda.empty_cache()
    return best


def results_of(heats: list[Heat], peak: float) -> list[Result]:
    """fsdp-mt runs in each heat of a setting, and only its first row is kept."""
    results: dict[tuple[str, str], Result] = {}
    for heat in heats:
        for system in heat.turns:
            results.setdefault((heat.name, system), _result(heat, system, peak))
    return list(results.values())


def _result(heat: Heat, system: str, peak: float) -> Result:
    tokens, flops = _work(heat)
    seconds, gigabytes = _cost(heat, system)
    ours = _cost(heat, US) if US in heat.turns else None
    return Result(
        heat.name,
        system,
        float(np.median(tokens / seconds)),
        float(np.median(seconds / ours[0])) if ours else None,
        gigabytes,
        ours[1] / gigabytes if ours else None,
        float(np.median(flops / seconds)) / peak,
        statistics.fmean(turn.loss for turn in heat.turns[system][-1]),
    )


def _work(heat: Heat) -> tuple[np.ndarray, np.ndarray]:
    """For each turn, the target tokens of all ranks, and a rank's mean FLOPs."""
    setting, schedule = heat.setting, heat.setting.schedule
    timed = np.array(heat.contents)[:, schedule.warm_up :, :2]  # (ranks, updates, sides)
    tokens = timed.sum(axis=0).reshape(schedule.turns, schedule.updates_a_turn, 2).sum(axis=1)
    flops = [setting.size.flops(setting.vocabulary, *sides) for sides in tokens.tolist()]
    return tokens[:, 1], np.array(flops, dtype=float) / len(heat.contents)


def _cost(heat: Heat, system: str) -> tuple[np.ndarray, float]:
    """The seconds of each turn and the peak in GB, both of the worst rank."""
    turns = heat.turns[system]
    seconds = np.array([max(turn.seconds for turn in ranks) for ranks in turns])
    return seconds, max(turn.peak_bytes for turn in turns[-1]) / 1e9


def report(heats: list[Heat], peak: float, ranks: int) -> str:
    """In Markdown."""
    titles = "Setting,System,Tokens/s,Our speed,GB a rank,Our memory,MFU,Last loss"
    formats = ("", "", ",.0f", ".2f", ".2f", ".2f", ".0%", ".2f")
    return "\n\n".join(
        [
            f"{ranks} rank{'s' * (ranks > 1)}, with fsdp-mt and transformers in {DTYPE}.\n"
            f"MFU is against the matmul peak of {peak / 1e9:,.0f} GFLOP/s a rank.",
            tabulate(results_of(heats, peak), titles.split(","), "github", formats),
            *(note for heat in heats for note in notes(heat)),
        ]
    )


def notes(heat: Heat) -> list[str]:
    """What the figures don't show: warnings, and the ends of failed jobs' logs."""
    warnings = [
        f"In {heat.name}, {system} warned: {text}"
        for system, texts in heat.warnings.items()
        for text in texts
    ]
    failures = [
        f"**In {heat.name}, {system} has failed.**\n\n```\n{reason}\n```"
        for system, reason in heat.failures.items()
    ]
    return warnings + failures


def warm_up_table(heats: list[Heat]) -> str:
    rows = [
        (heat.name, system, max(turn.seconds for turn in ranks))
        for heat in heats
        for system, ranks in heat.warm_ups.items()
    ]
    return tabulate(rows, ("Setting", "System", "Warm-up (s)"), "github", ".1f")


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, max(3.4, 0.35 * len(results))), layout="constrained")
    labels = [f"{result.system}, {result.setting}" for result in results]
    colours = ["tab:blue" if result.system.startswith(US) else "silver" for result in results]
    panels = [
        ("Target tokens/s", [result.tokens_per_second for result in results], "{:,.0f}"),
        ("Peak memory per rank (GB)", [result.gigabytes for result in results], "{:.2f}"),
    ]
    for axes, (title, values, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        axes.bar_label(axes.barh(labels, values, color=colours), fmt=form, padding=3)
        axes.set(title=title, xlim=(0, 1.15 * max(values)), ylim=(len(values) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
