"""Show a corpus's sentence pairs as they are read, before any filter."""

import argparse
import itertools
import sys

from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.text import json_line
from fsdp_mt_cli.arguments import PATH_HELP, add_layout, layout_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    add_layout(parser)
    parser.add_argument(
        "--limit",
        metavar="N",
        type=_count,
        default=10,
        help="pairs to show for each direction, or 0 for all (default: 10)",
    )


def run(args: argparse.Namespace) -> None:
    for pair, corpora in find_corpora([args.path], layout_of(args)).items():
        for texts in itertools.islice(itertools.chain.from_iterable(corpora), args.limit or None):
            line = json_line(dict(zip(pair, texts, strict=True)))
            sys.stdout.buffer.write(f"{line}\n".encode())
    sys.stdout.buffer.flush()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
