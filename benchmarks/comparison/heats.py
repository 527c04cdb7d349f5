"""Runs the systems of a setting in turns, on the same batches. One that fails stops no other."""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from benchmarks.comparison import room
from benchmarks.comparison.benchmark_settings import Setting
from benchmarks.comparison.systems import System, systems_of
from benchmarks.harness.fairseq_ranks import Content
from benchmarks.harness.jobs import Job, JobError
from benchmarks.harness.trainees import Turn, timed_turn
from benchmarks.harness.workload import DEVICE, PEER

_WARNING = re.compile(r"\| (?:WARNING|ERROR) \| (?:fairseq_plugins|fsdp_mt)\S* \| (.*)")


class Heat(contextlib.AbstractContextManager["Heat"]):
    """Systems that are alive together. Each list of `Turn`s has one for each rank."""

    def __init__(self, name: str, setting: Setting, systems: list[System]) -> None:
        self.name, self.setting, self.systems = name, setting, systems
        self.contents: list[list[Content]] = []  # by rank and update
        self.warm_ups: dict[str, list[Turn]] = {}
        self.turns: dict[str, list[list[Turn]]] = {}
        self.warnings: dict[str, list[str]] = {}  # such as that a graph was given up
        self.failures: dict[str, str] = {}
        self._jobs: dict[str, Job] = {}

    def start(self, data: Path, args: argparse.Namespace) -> None:
        for system in self.systems:
            self._jobs[system.name] = system.start(self.setting, data, args)

    def share_batches(self) -> None:
        """Returns when all systems hold their batches, and sleep."""
        contents = self.ask(methodcaller("contents"), [name for name in self._jobs if name != PEER])
        source = next(iter(contents), "")
        self.contents = contents.get(source, [])
        for name in contents:
            if contents[name] != self.contents:
                self._drop(name, f"Its batches differ from those of {source}.")
        if PEER not in self._jobs:
            return
        if batches := self.ask(methodcaller("batches"), [source]).get(source):
            self._jobs[PEER].send_each([methodcaller("feed", own) for own in batches])
            self._answers([PEER])
        else:
            self._drop(PEER, "No system was left to give it batches.")

    def warm_up(self) -> None:
        """Side by side on a GPU, where capture and compilation leave most cores idle."""
        work = partial(timed_turn, updates=self.setting.schedule.warm_up)
        self.warm_ups = self.ask(work, self._jobs) if DEVICE == "cuda" else self.ask_in_turn(work)

    def take_turns(self) -> None:
        schedule = self.setting.schedule
        work = partial(timed_turn, updates=schedule.updates_a_turn)
        rounds = [self.ask_in_turn(work) for _ in range(schedule.turns)]
        self.turns = {name: [answers[name] for answers in rounds] for name in self._jobs}

    def ask(self, function: Callable[[Any], Any], names: Iterable[str]) -> dict[str, list[Any]]:
        """The answers of those systems that survive it. They work side by side."""
        alive = [name for name in names if name in self._jobs]
        for name in alive:
            self._jobs[name].send(function)
        return self._answers(alive)

    def ask_in_turn(self, function: Callable[[Any], Any]) -> dict[str, list[Any]]:
        answers: dict[str, list[Any]] = {}
        for name in list(self._jobs):
            answers |= self.ask(function, [name])
        return answers

    def _answers(self, names: list[str]) -> dict[str, list[Any]]:
        answers = {}
        for name in names:
            try:
                answers[name] = self._jobs[name].receive()
            except JobError as error:
                self._drop(name, str(error))
        return answers

    def _drop(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        self._jobs.pop(name).__exit__()

    def __exit__(self, *error: Any) -> None:
        for name in list(self._jobs):
            with self._jobs.pop(name) as job:
                self.warnings[name] = list(dict.fromkeys(_WARNING.findall(job.log())))


def run_heats(
    settings: dict[str, Setting], folder_for: Callable[[int], Path], args: argparse.Namespace
) -> Iterator[Heat]:
    """Each heat, as soon as it has ended. Nothing else computes while one is timed."""
    heats = [heat for item in settings.items() for heat in _heats(*item, args)]
    for wave in _waves(heats, args):
        with contextlib.ExitStack() as stack:
            for heat in wave:
                stack.enter_context(heat).start(folder_for(heat.setting.vocabulary), args)
            for heat in wave:
                heat.share_batches()
            for heat in wave:
                print(f"Running {heat.name}", flush=True)
                with heat:
                    heat.warm_up()
                    heat.take_turns()
                yield heat


def _heats(name: str, setting: Setting, args: argparse.Namespace) -> Iterator[Heat]:
    """Systems that don't fit on a GPU together are split up, each part with its own fsdp-mt."""
    ours, *others = systems_of(name, setting, args)
    places = len(others)
    if DEVICE == "cuda":
        on_host = room.host_room(args.host_gb) / room.host_bytes(setting, args.ranks)
        on_device = room.device_room() / room.device_bytes(setting)
        places = max(1, int(min(on_host, on_device)) - 1)
    for start in range(0, len(others), places):
        yield Heat(name, setting, [ours, *others[start : start + places]])


def _waves(heats: list[Heat], args: argparse.Namespace) -> list[list[Heat]]:
    """Heats that start side by side, to save time. CPU ranks have no cores to spare for that."""
    limit = room.host_room(args.host_gb) if DEVICE == "cuda" else 0
    waves: list[list[Heat]] = []
    left = 0.0
    for heat in heats:
        need = len(heat.systems) * room.host_bytes(heat.setting, args.ranks)
        if need > left:
            waves.append([])
            left = limit
        waves[-1].append(heat)
        left -= need
    return waves
