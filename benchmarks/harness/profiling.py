"""Where the time of an update goes, by torch's profiler. It is a part of `make check-gpu`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.trainees import Trainee, timed_turn

TOP = 25


class Profile(NamedTuple):
    text: str  # in Markdown
    has_kernels: bool


def profile_updates(trainee: Trainee, updates: int) -> Profile:
    """Takes that many updates twice: the profiler slows the host, so first without it."""
    on_gpu = torch.cuda.is_available()
    plain = timed_turn(trainee, updates)
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        profiled = timed_turn(trainee, updates)
    events = list(profiler.events() or [])
    kernels = list(filter(_is_on_gpu if on_gpu else _is_outermost_operator, events))
    on_host = [event for event in events if event.device_type == DeviceType.CPU]
    totals = {
        "Wall time (ms)": 1e3 * plain.seconds,
        "Wall time under the profiler (ms)": 1e3 * profiled.seconds,
        "Device busy (ms)": covered((e.time_range.start, e.time_range.end) for e in kernels) / 1e3,
        "Kernels and copies": len(kernels),
        "Kernel launches by the host": sum("LaunchKernel" in event.name for event in on_host),
        "Graph launches by the host": sum("GraphLaunch" in event.name for event in on_host),
        "Waits for the device, with the timer's": sum(
            "Synchronize" in event.name for event in on_host
        ),
    }
    rows = [(name, total / updates) for name, total in totals.items()]
    tables = [
        tabulate(rows, ("One update", "Mean"), "github", ",.1f"),
        _top("Kernel", [(e.name, e.time_range.elapsed_us()) for e in kernels], updates),
        _top(
            "Host operator, own time", [(e.name, e.self_cpu_time_total) for e in on_host], updates
        ),
    ]
    return Profile("\n\n".join(tables), bool(kernels))


def _is_on_gpu(event: Any) -> bool:
    """The device's timeline also repeats the host's named ranges, which are no work."""
    return event.device_type == DeviceType.CUDA and not event.is_user_annotation


def _is_outermost_operator(event: Any) -> bool:
    """A CPU's stand-in for a kernel."""
    parent = event.cpu_parent
    return event.name.startswith("aten::") and not (parent and parent.name.startswith("aten::"))


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Streams overlap, so a sum would count some time twice."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _top(title: str, durations: list[tuple[str, float]], updates: int) -> str:
    microseconds = defaultdict(list)
    for name, duration in durations:
        microseconds[name].append(duration)
    total = sum(duration for _, duration in durations) or 1
    rows = [
        (f"`{_short(name)}`", sum(own) / 1e3 / updates, sum(own) / total, len(own) / updates)
        for name, own in sorted(microseconds.items(), key=lambda item: -sum(item[1]))[:TOP]
    ]
    titles = (title, "ms an update", "Share", "Calls")
    return tabulate(rows, titles, "github", ("", ".2f", ".1%", ".0f"))


def _short(name: str) -> str:
    """What an elementwise kernel computes comes late in its name, after these."""
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::", "at::"):
        name = name.replace(noise, "")
    return name[:140]
