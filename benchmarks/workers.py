"""Compares the peak PSS of a CPU rank and its data workers with `host_gb` and `fsdp-mt plan`.

python -m benchmarks.workers
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.harness import workload
from benchmarks.planner import predicted

CHECKOUT = Path(__file__).parent.parent
VOCABULARY = 29_000  # which gives the base architecture 59M parameters
# Validating after each of them forks new workers from a rank that has all its state.
UPDATES = 3
FLAGS = (
    "--cpu --distributed-world-size 1 --cpu-offload --optimizer cpu_adam --max-tokens 512 "
    f"--no-save --max-update {UPDATES} --log-format json --log-interval 1"
)
VALIDATION = "--validate-interval-updates 1 --max-valid-steps 1"


def validating_flags(data: Path) -> str:
    """The workload has no validation set, so its training set serves as one."""
    for path in data.glob("train.*"):
        if not (link := path.with_name(path.name.replace("train", "valid", 1))).exists():
            link.symlink_to(path.name)
    return workload.flags(data, workload.OURS, FLAGS).replace("--disable-validation", VALIDATION)


def family_pss(rank: int) -> int:
    """The bytes of the processes in the rank's group, with shared pages shared out."""
    total = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            if os.getpgid(int(folder.name)) == rank:
                lines = (folder / "smaps_rollup").read_text().splitlines()
                total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total * 1024


def measure(flags: str, checkout: Path) -> tuple[int, float]:
    """The peak PSS of a run and its last `host_gb`, both in bytes."""
    flags += f" --user-dir {checkout / 'fairseq_plugins'}"
    command = [sys.executable, "-m", "fairseq_cli.train", *shlex.split(flags)]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryFile("w+") as log:
        peak, last = 0, 0
        with subprocess.Popen(
            command, cwd=checkout, env=env, stdout=log, stderr=log, start_new_session=True
        ) as rank:
            while rank.poll() is None:
                # A fork between two processes' readings counts pages twice, but not twice in a row.
                now = family_pss(rank.pid)
                peak, last = max(peak, min(now, last)), now
                time.sleep(0.05)
        log.seek(0)
        lines = log.readlines()
    if rank.returncode:
        sys.exit("".join(lines[-30:]))
    row = next(line for line in reversed(lines) if '"host_gb"' in line)
    return peak, float(json.loads(row[row.index("{") :])["host_gb"]) * 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_data_arguments(parser)
    parser.add_argument("--workers", metavar="N", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--flags", default="", help="more of fairseq-train's")
    parser.add_argument(
        "--checkout", metavar="DIR", type=Path, default=CHECKOUT, help="train with that one's code"
    )
    args = parser.parse_args()
    rows = []
    with workload.data_folders(args) as data:
        for workers in args.workers:
            flags = f"{validating_flags(data(VOCABULARY))} --num-workers {workers} {args.flags}"
            peak, logged = measure(flags, args.checkout.resolve())
            plan = predicted(flags, ranks=1)
            errors = logged / peak - 1, plan / peak - 1
            rows.append((workers, peak / 1e9, logged / 1e9, errors[0], plan / 1e9, errors[1]))
    titles = ("Workers", "Peak PSS (GB)", "host_gb (GB)", "Error", "Plan (GB)", "Error")
    print(tabulate(rows, titles, "github", ("", ".2f", ".2f", "+.1%", ".2f", "+.1%")))


if __name__ == "__main__":
    main()
