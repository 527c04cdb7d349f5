"""Arguments that several subcommands take."""

import argparse
from pathlib import Path
from typing import Any

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.formats import format_names
from fsdp_mt.corpus.readers.read_options import ReadOptions, parse_columns
from fsdp_mt.errors import OptionError

PATH_HELP = (
    f"a {format_names()} file; a folder or an archive; a prefix, like train for train.en and "
    "train.de; or en=FILE,de=FILE"
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_layout(parser: Any, required: bool = True) -> None:
    """The flags that say how to read a corpus, for a parser or a group of its flags."""
    parser.add_argument("--pairs", required=required, help="directions, like en-de,en-fr")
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


def layout_of(args: argparse.Namespace) -> ReadOptions:
    columns = parse_columns(args.columns) if args.columns else {}
    return ReadOptions(parse_pairs(args.pairs), columns, args.quotes)


def check_new_folder(out: Path) -> None:
    """An empty one will do."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise OptionError(f"{out} exists already. Choose another --out.")
