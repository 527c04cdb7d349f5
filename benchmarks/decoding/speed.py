"""How fast each system translates Multi30k's test set on one core, and gives its first line.

python -m benchmarks.decoding.speed --multi30k DIR [--against CHECKOUT_OF_39a6fca]
"""

import argparse
import collections
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.decoding import translators
from benchmarks.decoding.base_model import Models, command, environment, make_models
from benchmarks.harness.jobs import ROOT
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.subwords import Subwords

_PAIR = Pair("en", "de")
_TORCH, _ON_CT2, _CT2 = "fsdp-mt", "fsdp-mt on the export", "CTranslate2 alone"
_MOST_LINES = 100  # of a batch
_PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def _batches(test: Path, subwords: Path, every: int) -> Iterator[tuple[int, list[str]]]:
    """A batch's references have one length, which each system can then set by its own options."""
    (corpus,) = find_corpora([str(test)], ReadOptions([_PAIR], {}, None))[_PAIR]
    split, by_length = Subwords.load(subwords).encode_line, collections.defaultdict(list)
    for source, reference in corpus:
        by_length[len(split(reference))].append(source)
    for length, lines in sorted(by_length.items())[::every]:
        for start in range(0, len(lines), _MOST_LINES):
            yield length, lines[start : start + _MOST_LINES]


def _ask(system: Any, *request: Any) -> Any:
    print(json.dumps(request), file=system.stdin, flush=True)
    return json.loads(system.stdout.readline() or sys.exit(f"{system.args} has failed."))


def _speeds(models: Models, batches: list[tuple[int, list[str]]], against: Path | None) -> str:
    plans = {
        _TORCH: ("ours", models.checkpoint, ROOT),
        **({str(against): ("earlier", models.checkpoint, against)} if against else {}),
        "transformers": ("transformers", models.hf, ROOT),
        _ON_CT2: ("ours", models.ctranslate2, ROOT),
        _CT2: ("ctranslate2", models.ctranslate2, ROOT),
    }
    tokens, rows = sum(length * len(lines) for length, lines in batches), []
    with contextlib.ExitStack() as stack:
        systems = {}
        for name, (kind, model, checkout) in plans.items():
            args = [sys.executable, translators.__file__, kind, str(model)]
            process = subprocess.Popen(args, env=environment(checkout), **_PIPES)
            systems[name] = stack.enter_context(process)
            _ask(process, batches[0][1], 5, 2)  # to warm up
        for beam in (1, 5):
            turns = [
                {name: _ask(system, lines, beam, length) for name, system in systems.items()}
                for length, lines in batches
            ]
            seconds = {name: sum(turn[name][0] for turn in turns) for name in systems}
            texts = {name: [line for turn in turns for line in turn[name][1]] for name in systems}
            for name in systems:
                ours = _ON_CT2 if name in (_ON_CT2, _CT2) else _TORCH
                same = statistics.fmean(map(str.__eq__, texts[name], texts[ours]))
                versus = [f"{seconds[name] / seconds[ours]:.2f}", f"{same:.0%}"] * (name != ours)
                rows.append([beam, name, f"{tokens / seconds[name]:,.0f}", *versus])
    count = sum(len(lines) for _, lines in batches)
    table = tabulate(rows, ["Beam", "System", "Tokens/s", "Speed ratio", "Same text"], "github")
    return f"{count} sentences in {len(batches)} batches, with {tokens:,} tokens\n\n{table}"


def _first_line(model: Path, checkout: Path) -> float:
    """The wall time of the command. Ours must give 12 tokens, and an earlier one may give none."""
    length = ("--min-length", 12) if checkout == ROOT else ()
    args = command("translate", model, "--from", "en", "--to", "de", *length)
    start = time.perf_counter()
    process: Any = subprocess.Popen(args, env=environment(checkout), **_PIPES)
    with process:
        with process.stdin:
            print("A dog runs.", file=process.stdin)
        if not process.stdout.readline():
            sys.exit(f"{args} has failed.")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", metavar="DIR", type=Path, required=True)
    parser.add_argument("--against", metavar="CHECKOUT", type=Path)
    parser.add_argument("--every", metavar="N", type=int, default=3, help="N-th length is taken")
    parser.add_argument("--arch", default="fsdp_transformer_base")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keeps the models for a next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = make_models(args.multi30k, args.keep or Path(scratch), args.arch)
        batches = list(_batches(args.multi30k / "test_2016_flickr", models.subwords, args.every))
        print(_speeds(models, batches, args.against), end="\n\n", flush=True)
        starts = {_TORCH: (models.checkpoint, ROOT), _ON_CT2: (models.ctranslate2, ROOT)}
        starts |= {str(args.against): (models.checkpoint, args.against)} if args.against else {}
        turns = [[_first_line(*start) for start in starts.values()] for _ in range(3)]
        rows = zip(starts, map(statistics.median, zip(*turns, strict=True)), strict=True)
        print(tabulate(rows, ["System", "Seconds to the first line"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
