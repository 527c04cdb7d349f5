"""Compares what `fsdp-mt plan` predicts with the measured peak of CPU ranks.

python -m benchmarks.planner
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from fairseq import options
from tabulate import tabulate

from benchmarks.harness import workload
from benchmarks.harness.fairseq_ranks import fairseq_train
from benchmarks.harness.jobs import Job
from fairseq_plugins.patches.flags import convert_namespace_to_omegaconf, parse_args_and_arch
from fairseq_plugins.planning.planner import make_plan

UPDATES, LENGTH = 3, 20
_OFFLOAD = "--update-freq 2 --recompute-policy all --cpu-offload"

# The architecture's size, the vocabulary, the ranks, and more flags.
# None of these is a run on which the planner's constants were set.
SETTINGS = [
    ("tiny", 32_000, 2, "--max-tokens 4096 --row-width 128 --recompute-policy all"),
    ("base", 8_000, 2, f"--max-tokens 512 {_OFFLOAD} --keep-on-device none"),
    ("base", 32_000, 2, f"--max-tokens 512 {_OFFLOAD} --keep-on-device shards"),
    ("base", 32_000, 3, f"--max-tokens 256 {_OFFLOAD} --keep-on-device whole"),
    ("base", 8_000, 1, "--max-tokens 1024 --update-freq 2 --keep-on-device whole"),
    ("big", 8_000, 2, "--max-tokens 256 --update-freq 2 --keep-on-device whole"),
]


def predicted(flags: str, ranks: int) -> int:
    args = parse_args_and_arch(options.get_training_parser(), flags.split())
    return make_plan(convert_namespace_to_omegaconf(args), ranks, length=LENGTH).memory().totals[1]


def measured(flags: str, ranks: int) -> int:
    with Job(ranks, fairseq_train, flags) as job:
        peaks = [job.ask() for _ in range(UPDATES)]
    return max(peaks[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_corpus_argument(parser)
    args = parser.parse_args()
    rows: list[Any] = []
    with tempfile.TemporaryDirectory() as scratch:
        for size, vocabulary, ranks, more in SETTINGS:
            data = workload.prepare(args.multi30k, Path(scratch), vocabulary)
            own = f"--arch fsdp_transformer_{size} --no-save {more}"
            flags = workload.flags(data, workload.OURS, "--bf16", own)
            plan, peak = predicted(flags, ranks), measured(flags, ranks)
            rows.append((size, vocabulary, ranks, more, plan / 1e9, peak / 1e9, plan / peak - 1))
            print(".", end="", file=sys.stderr, flush=True)
    titles = ("Model", "Vocabulary", "Ranks", "Flags", "Plan (GB)", "Measured", "Error")
    print("\n" + tabulate(rows, titles, "github", ("", "", "", "", ".2f", ".2f", "+.1%"), ","))


if __name__ == "__main__":
    main()
