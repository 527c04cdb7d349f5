"""Show a corpus's sentence pairs as they are read, before any filter."""

import argparse
import itertools
import json
import sys
from typing import TYPE_CHECKING

from fsdp_mt.corpus.pairs import parse_pairs

if TYPE_CHECKING:
    from fsdp_mt.corpus.readers.columns import Layout

PATH_HELP = (
    "a TSV, CSV, JSON Lines or TMX file; a prefix, like train for train.en and train.de; or "
    "en=FILE,de=FILE"
)

# JSON allows these inside a string, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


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


def add_layout(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a corpus. `prepare` takes them too."""
    parser.add_argument("--pairs", required=True, help="directions, like en-de,en-fr")
    parser.add_argument(
        "--columns",
        metavar="LANG=COLUMN,...",
        help="for files that don't name their languages: en=2,de=3, or en=Original,de=Final",
    )
    parser.add_argument(
        "--quotes",
        choices=["csv", "literal"],
        help="whether a table's quotes enclose cells or are text (default: as the file shows)",
    )


def layout_of(args: argparse.Namespace) -> "Layout":
    from fsdp_mt.corpus.readers.columns import Layout, parse_columns

    columns = parse_columns(args.columns) if args.columns else {}
    return Layout(parse_pairs(args.pairs), columns, args.quotes)


def run(args: argparse.Namespace) -> None:
    from fsdp_mt.corpus.readers.sources import find_corpora

    for pair, (corpus,) in find_corpora([args.path], layout_of(args)).items():
        for texts in itertools.islice(corpus, args.limit or None):
            line = json.dumps(dict(zip(pair, texts, strict=True)), ensure_ascii=False)
            sys.stdout.buffer.write(f"{line.translate(_LINE_BREAKS)}\n".encode())
    sys.stdout.buffer.flush()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
