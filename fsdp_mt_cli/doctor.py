"""Check the installation and this machine, and say how to mend what is wrong."""

import argparse
import itertools
import sys

from fsdp_mt_cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=120,
        help="for each check (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_mt_cli.diagnosis import installation, running

    problems = 0
    for topic, text, remedy in itertools.chain(installation.check(), running.check(args.timeout)):
        print(f"{'PROBLEM' if remedy else 'ok':<9}{topic:<15}{text}", flush=True)
        if remedy:
            print(f"{'':<24}{remedy}", flush=True)
            problems += 1
    if problems:
        sys.exit(f"fsdp-mt: Found {problems} problem{'s' * (problems > 1)}.")
