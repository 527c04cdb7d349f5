"""Measures how `fsdp-mt prepare` grows with the corpus, and times it against fairseq's way.

    python -m benchmarks.prepare [--corpus PATH --pair en-de] [--scale 0.1]
    python -m benchmarks.prepare --multi-parallel [--against CHECKOUT] [--scale 0.1]

Each run is a command of its own, start-up included, on all the cores that this one may use. Memory
is the peak of the summed resident sets of its processes, read from Linux's /proc. The second
form counts the CPU time of all directions of one table, and compares it with another checkout's.
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.made_up_text import made_up_pairs, made_up_rows, write
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.subwords import Subwords

SMALL, COMPARED, LARGE, VALID = 200_000, 500_000, 2_000_000, 1000
LANGUAGES, ROWS = ("en", "de", "fr", "es", "it", "nl", "pl", "cs", "sv", "fi"), 100_000
CORES = len(os.sched_getaffinity(0))

# sentencepiece at its best: batches on all cores, and no start-up but its own.
SPM_ENCODE = """
import itertools, sys, sentencepiece
model, threads, *files = sys.argv[1:]
processor = sentencepiece.SentencePieceProcessor(model)
for source, target in zip(files[::2], files[1::2]):
    with open(source, encoding="utf-8") as lines, open(target, "w", encoding="utf-8") as out:
        while batch := [line.rstrip("\\n") for line in itertools.islice(lines, 20_000)]:
            rows = processor.encode(batch, out_type=str, num_threads=int(threads))
            out.writelines(" ".join(row) + "\\n" for row in rows)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def resident_bytes(pid: int) -> int:
    """Of a process and all its descendants."""
    total = 0
    with contextlib.suppress(OSError):  # it has just ended
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(name: str, *commands: list[object]) -> Cost:
    start, peak = time.perf_counter(), 0
    for command in commands:
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log) as job,
        ):
            while job.poll() is None:
                peak = max(peak, resident_bytes(job.pid))
                time.sleep(0.03)
            if job.returncode:
                log.seek(0)
                sys.exit(f"{name} failed:\n{log.read()}")
    cost = Cost(time.perf_counter() - start, peak / 1e6)
    print(f"{name:<58}{cost.seconds:7.1f} s{cost.megabytes:7,.0f} MB", flush=True)
    return cost


def ours(folder: Path, pair: Pair, size: int, model: Path | None) -> Cost:
    out = folder / f"{'given' if model else 'trained'}-{size}"
    command: list[object] = ["-m", "fsdp_mt_cli", "prepare", "--pairs", pair, "--out", out]
    command += ["--train", folder / str(size), "--valid", folder / "valid"]
    name = f"prepare, {size:,} pairs, {'given a' if model else 'training the'} subword model"
    cost = measure(name, [*command, *(["--spm", model] if model else [])])
    kept = json.loads((out / "report.json").read_text())["splits"]["train"][str(pair)]["kept"]
    if kept < 0.99 * size:
        print(f"    The filters left only {kept:,} pairs to binarize.")
    return cost


def stock(folder: Path, pair: Pair, size: int, model: Path) -> Cost:
    encode: list[object] = ["-c", SPM_ENCODE, model, CORES]
    for name, language in itertools.product((size, "valid"), pair):
        encode += [folder / f"{name}.{language}", folder / f"{name}.pieces.{language}"]
    binarize: list[object] = ["-m", "fairseq_cli.preprocess", "--workers", CORES]
    binarize += ["-s", pair.source, "-t", pair.target, "--destdir", folder / "stock"]
    binarize += ["--trainpref", folder / f"{size}.pieces", "--validpref", folder / "valid.pieces"]
    binarize += ["--srcdict", model.with_name(f"dict.{pair.source}.txt"), "--joined-dictionary"]
    return measure(f"sentencepiece and fairseq-preprocess, {size:,} pairs", encode, binarize)


def write_table(folder: Path, rows: int) -> None:
    """A multi-parallel table, and a subword model for it."""
    table = list(itertools.islice(made_up_rows(len(LANGUAGES)), rows))
    with open(folder / "table.tsv", "w", encoding="utf-8") as file:
        file.writelines("\t".join(row) + "\n" for row in [LANGUAGES, *table])
    sample = itertools.chain.from_iterable(table[:2000])
    (folder / "spm.model").write_bytes(Subwords.train(sample, 8000).model)


def all_directions(folder: Path, checkout: Path, out: str) -> float:
    """The CPU seconds that the code in `checkout` takes for the table, with its workers."""
    pairs = ",".join(map("-".join, itertools.permutations(LANGUAGES, 2)))
    command = [sys.executable, "-m", "fsdp_mt_cli", "prepare", "--pairs", pairs, "--out", out]
    command += ["--train", "table.tsv", "--spm", "spm.model"]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    sizes = {stat.st_ino: stat.st_size for stat in map(Path.stat, (folder / out).rglob("*.*"))}
    print(f"{checkout!s:<40}{seconds:7.1f} CPU-seconds{sum(sizes.values()) / 1e6:7,.0f} MB on disk")
    return seconds


def multi_parallel(rows: int, against: Path | None) -> None:
    print(f"All directions of {len(LANGUAGES)} languages and {rows:,} rows, on {CORES} cores")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_table(folder, rows)
        own = all_directions(folder, Path(__file__).parents[1], "own")
        if against:
            other = all_directions(folder, against, "other")
            print(f"This checkout takes {own / other:.2f} of the other's time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", metavar="PATH", help="with 2,001,000 pairs (default: made up)")
    parser.add_argument("--pair", default="en-de")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the corpus sizes")
    parser.add_argument("--multi-parallel", action="store_true", help="time 90 directions instead")
    parser.add_argument("--against", metavar="CHECKOUT", type=Path, help="with --multi-parallel")
    args = parser.parse_args()
    if args.multi_parallel:
        if args.corpus:
            parser.error("--multi-parallel makes its own corpus")
        multi_parallel(round(ROWS * args.scale), args.against)
        return
    if args.against:
        parser.error("--against needs --multi-parallel")
    (pair,) = parse_pairs(args.pair)
    small, compared, large = (round(size * args.scale) for size in (SMALL, COMPARED, LARGE))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for size in (small, compared, large):
            corpora = find_corpora([args.corpus], ReadOptions([pair]))[pair] if args.corpus else []
            pairs = iter(corpora[0]) if corpora else made_up_pairs()
            write(folder / "valid", pair, pairs, VALID)
            write(folder / str(size), pair, pairs, size)

        print(f"{CORES} cores")
        model = folder / f"trained-{small}" / "spm.model"
        growth = {
            name: [ours(folder, pair, size, given) for size in (small, large)]
            for name, given in (("training the subword model", None), ("given one", model))
        }
        own, peer = ours(folder, pair, compared, model), stock(folder, pair, compared, model)

    print()
    for name, (before, after) in growth.items():
        print(
            f"From {small:,} to {large:,} pairs, {name}: {after.seconds / before.seconds:.1f} "
            f"times the time, {after.megabytes - before.megabytes:+,.0f} MB"
        )
    speed = peer.seconds / own.seconds
    print(f"Against sentencepiece and fairseq-preprocess: {speed:.1f} times as fast")


if __name__ == "__main__":
    main()
