"""Checks a machine's GPU with tests, benchmarks and a profile, and writes one report.

    make check-gpu [PARTS="speed profile"] [MULTI30K=DIR]

Without a GPU, the same code runs on the CPU at a tiny size.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

from benchmarks import host
from benchmarks.comparison import results
from benchmarks.comparison.benchmark_settings import SETTINGS, Setting
from benchmarks.comparison.heats import Heat, run_heats
from benchmarks.comparison.systems import System, add_system_arguments
from benchmarks.harness import workload
from benchmarks.harness.jobs import ROOT
from benchmarks.harness.profiling import profile_updates
from benchmarks.harness.workload import DEVICE

# The largest is last, so that the others' waiting jobs have left the GPU by then.
SPEED = ("base", "big-4096-no-recomputation", "big", "big-no-recomputation")
PROFILED, PROFILED_UPDATES = "big-no-recomputation", 3
CORES = len(os.sched_getaffinity(0))

_Folders = Callable[[int], Path]


class Section(NamedTuple):
    """What a part has found so far."""

    text: str
    has_failed: bool = False


def tests(folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    marks = "gpu and essential" if DEVICE == "cuda" else "essential and not gpu"
    workers = max(2, min(6, CORES // 2))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=5", "-m", marks]
    command += ["--numprocesses", str(workers)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT) as process,
    ):
        try:
            ending = f"ended with status {process.wait(args.timeout)}"
        except subprocess.TimeoutExpired:
            process.kill()
            ending = f"was stopped after {args.timeout:g} seconds"
        log.seek(0)
        output = log.read()[-12_000:].strip()
    yield Section(f'`pytest -m "{marks}"` {ending}.\n\n```\n{output}\n```', process.returncode != 0)


def speed(folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    return _compare(args.settings, folder_for, args)


def offload(folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    return _compare(["offload"], folder_for, args)


def _compare(names: list[str], folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    peak, heats = results.matmul_peak(), []
    for heat in run_heats({name: _setting(name) for name in names}, folder_for, args):
        heats.append(heat)
        text = f"{results.report(heats, peak, args.ranks)}\n\n{results.warm_up_table(heats)}"
        yield Section(text, any(heat.failures for heat in heats))


def host_cost(folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    yield Section(host.measure(folder_for(8_000)))


def profile(folder_for: _Folders, args: argparse.Namespace) -> Iterator[Section]:
    setting = _setting(PROFILED)
    schedule = setting.schedule._replace(turns=2, updates_a_turn=PROFILED_UPDATES)
    systems = [System.variant(flags) for flags in dict.fromkeys(args.profile_flags or [""])]
    with Heat(PROFILED, setting._replace(schedule=schedule), systems) as heat:
        heat.start(folder_for(setting.vocabulary), args)
        heat.share_batches()
        heat.warm_up()
        answers = heat.ask_in_turn(partial(profile_updates, updates=PROFILED_UPDATES))
    texts = [f"### {name} in {PROFILED}\n\n{ranks[0].text}" for name, ranks in answers.items()]
    is_blind = not all(ranks[0].has_kernels for ranks in answers.values())
    texts += ["**The profiler saw no kernels. It needs CUPTI.**"] * is_blind
    yield Section("\n\n".join([*texts, *results.notes(heat)]), is_blind or bool(heat.failures))


PARTS = {"tests": tests, "speed": speed, "offload": offload, "host": host_cost, "profile": profile}


def _setting(name: str) -> Setting:
    return SETTINGS[name] if DEVICE == "cuda" else SETTINGS[name].tiny()


class Report:
    """It is written anew at each change, so that a killed run leaves what it had."""

    def __init__(self, path: Path, parts: list[str]) -> None:
        self._path, self._machine = path, _machine()
        self._states: dict[str, tuple[str, float]] = dict.fromkeys(parts, ("not run", 0))
        self._texts: dict[str, str] = {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def note(self, part: str, state: str, seconds: float, text: str) -> None:
        self._states[part], self._texts[part] = (state, seconds), text
        rows = [(name, *values) for name, values in self._states.items()]
        states = tabulate(rows, ("Part", "State", "Seconds"), "github", ".0f")
        sections = [f"## {name}\n\n{body}" for name, body in self._texts.items()]
        blocks = ["# fsdp-mt on this machine", self._machine, states, *sections]
        self._path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _machine() -> str:
    gpu = "none, so the models are tiny and their speeds mean little"
    if DEVICE == "cuda":
        device = torch.cuda.get_device_properties(0)
        gpu = f"{device.name}, {device.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    rows = [
        ("GPU", gpu),
        ("Host", f"{next(models, platform.machine())}, {CORES} cores, {memory:.0f} GiB"),
        ("Python", platform.python_version()),
        *((name, _version(name)) for name in ("torch", "transformers", "fairseq", "fairscale")),
    ]
    return tabulate(rows, ("Component", "Found"), "github", disable_numparse=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def run_part(part: str, report: Report, folder_for: _Folders, args: argparse.Namespace) -> bool:
    """Whether it has passed."""
    start, section = time.perf_counter(), Section("")
    report.note(part, "unfinished", 0, "")
    try:
        for section in PARTS[part](folder_for, args):
            report.note(part, "unfinished", time.perf_counter() - start, section.text)
    except Exception:
        section = Section(f"{section.text}\n\n```\n{traceback.format_exc()}```".strip(), True)
    state, seconds = "failed" if section.has_failed else "passed", time.perf_counter() - start
    report.note(part, state, seconds, section.text)
    print(f"{part}: {state} after {seconds:.0f} s", flush=True)
    return not section.has_failed


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (all)")
    parser.add_argument("--report", type=Path, default=Path("check-gpu.md"))
    workload.add_data_arguments(parser)
    add_system_arguments(parser, ranks=1)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SPEED, help="of speed")
    parser.add_argument(
        "--profile-flags",
        action="append",
        metavar="FLAGS",
        help="more flags for a profile, as in --profile-flags=--cuda-graph. Repeatable",
    )
    args = parser.parse_args(argv)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is no part. Choose from {', '.join(PARTS)}.")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    parts = list(dict.fromkeys(args.parts or PARTS))
    report = Report(args.report, parts)
    with workload.data_folders(args) as folder_for:
        passed = [run_part(part, report, folder_for, args) for part in parts]
    print(f"The report is in {args.report}.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
