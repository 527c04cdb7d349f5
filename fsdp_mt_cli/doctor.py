"""Check the installation and this machine, or a data folder, and say how to mend what is wrong."""

import argparse
import itertools
import sys
from pathlib import Path

from fsdp_mt_cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=120,
        help="for each check (default: %(default)s)",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        type=Path,
        nargs="+",
        help="read these data folders whole, instead of checking the machine",
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_mt_cli.diagnosis import data_folder, installation, probe_runner

    if args.data:
        findings = itertools.chain.from_iterable(map(data_folder.check, args.data))
    else:
        findings = itertools.chain(installation.check(), probe_runner.check(args.timeout))
    problems = 0
    # Each line is printed as soon as it is known, because a later check may hang.
    for topic, text, remedy, is_warning in findings:
        verdict = "warning" if is_warning else "PROBLEM" if remedy else "ok"
        print(f"{verdict:<9}{topic:<15}{text}", flush=True)
        if remedy:
            print(f"{'':<24}{remedy}", flush=True)
            problems += not is_warning
    if problems:
        sys.exit(f"fsdp-mt: Found {problems} problem{'s' * (problems > 1)}.")
