"""Peak memory of a resumed run against a fresh one's, and the times to save and to load.

python -m benchmarks.resuming
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.harness import workload
from benchmarks.harness.fairseq_ranks import fairseq_train
from benchmarks.harness.jobs import Job

SAVERS = "--checkpoint-activations --cpu-offload --optimizer cpu_adam --max-tokens 256"
BIG = "--arch fsdp_transformer_big --encoder-layers {0} --decoder-layers {0}"
KINDS = {"full": "", "sharded": "--use-sharded-state"}


def run(flags: str, updates: int, until: int) -> tuple[list[float], str]:
    """Each rank's peak in GB after that many updates, and the log of the whole run."""
    with Job(2, fairseq_train, f"{flags} --max-update {until}") as job:
        peaks = [job.ask() for _ in range(updates)]
        return [peak / 1e9 for peak in peaks[-1]], job.finish()


def measure(data: Path, layers: int, kinds: list[str], updates: int) -> None:
    flags = workload.flags(data, workload.OURS, "--bf16", SAVERS, BIG.format(layers))
    rows = []
    for kind in kinds:
        # Saving starts after the last report, so the fresh peak is that of a run without it.
        fresh, log = run(f"{flags} {KINDS[kind]}", updates, until=updates)
        saving = float(re.findall(r"writing took ([\d.]+) seconds", log)[0])
        peak = max(map(int, re.findall(r"peak was (\d+) bytes", log))) / 1e9
        size = sum(path.stat().st_size for path in (data / "checkpoints").rglob("*.pt")) / 1e9
        resumed, log = run(f"{flags} {KINDS[kind]} --no-save", updates, until=2 * updates)
        loading = float(re.findall(r"loading took ([\d.]+) seconds", log)[0])
        shutil.rmtree(data / "checkpoints")
        for rank, (before, after) in enumerate(zip(fresh, resumed, strict=True)):
            rows.append((kind, size, saving, peak, loading, rank, before, after, after / before))
    print(re.findall(r"[\d,]+ trained parameters", log)[0])
    titles = "Kind,GB,Save (s),Peak with it,Load (s),Rank,Fresh peak (GB),Resumed,Ratio"
    print(
        tabulate(
            rows, titles.split(","), "github", ("", ".2f", ".1f", ".2f", ".1f", "", *[".3f"] * 3)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_corpus_argument(parser)
    parser.add_argument("--layers", type=int, default=12, help="on each side of Transformer-big")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--updates", type=int, default=2, help="before the save, and after it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = workload.prepare(args.multi30k, Path(scratch), 8_000)
        measure(data, args.layers, args.kinds, args.updates)


if __name__ == "__main__":
    main()
