"""`--output`, for the commands that write a line for each line of their input."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdp_mt.bulk.outputs import Output, StreamOutput, check_output, fingerprint, open_output
from fsdp_mt.errors import OptionError
from fsdp_mt.translation.backend import Backend


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help="compressed if it ends in .gz, .xz, .bz2 or .zst. The same command resumes it",
    )
    parser.add_argument("--overwrite", action="store_true", help="start an existing --output again")


def check(args: argparse.Namespace, inputs: Sequence[Path]) -> None:
    if args.output:
        check_output(args.output, args.overwrite, [*inputs, *args.models])
    elif args.overwrite:
        raise OptionError("--overwrite needs --output.")


def opened(
    args: argparse.Namespace, backend: Backend, settings: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Output]:
    """`settings` are the command's own, which a resumed run must repeat."""
    if not args.output:
        return contextlib.nullcontext(StreamOutput(sys.stdout.buffer))
    shared = {"MODEL": fingerprint(backend.files), "--tag": args.tag, "--precision": args.precision}
    return open_output(args.output, {**shared, **settings}, args.overwrite)
