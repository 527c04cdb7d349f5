"""Training speed and memory, against transformers and stock fairseq: `make bench`.

The systems of a setting all stay alive, and take turns on the same batches.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from benchmarks.comparison import results
from benchmarks.comparison.benchmark_settings import SETTINGS, Setting
from benchmarks.comparison.heats import run_heats
from benchmarks.comparison.systems import add_system_arguments
from benchmarks.harness import workload

DEFAULT = ("8k", "8k-no-recomputation", "128k")


def adjusted(setting: Setting, args: argparse.Namespace) -> Setting:
    if args.tiny:
        setting = setting.tiny()
    schedule = setting.schedule.timing(args.updates) if args.updates else setting.schedule
    schedule = schedule._replace(warm_up=args.warm_up or schedule.warm_up)
    return setting._replace(tokens=args.tokens or setting.tokens, schedule=schedule)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workload.add_data_arguments(parser)
    add_system_arguments(parser, ranks=torch.cuda.device_count() or 2)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=DEFAULT)
    parser.add_argument("--tokens", type=int, help="the most in a rank's micro-batch")
    parser.add_argument("--warm-up", type=int, help="untimed updates")
    parser.add_argument("--updates", type=int, help="timed, after the warm-up")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the benchmark")
    parser.add_argument("--plot", type=Path, default=Path("bench.png"))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    settings = {name: adjusted(SETTINGS[name], args) for name in args.settings}
    peak = results.matmul_peak()
    with workload.data_folders(args) as folder_for:
        heats = list(run_heats(settings, folder_for, args))
    print(f"\n{results.report(heats, peak, args.ranks)}", flush=True)
    if (rows := results.results_of(heats, peak)) and importlib.util.find_spec("matplotlib"):
        results.plot(rows, args.plot)
        print(f"\nThe plot is in {args.plot}.")
    sys.exit(int(any(heat.failures for heat in heats)))


if __name__ == "__main__":
    main()
