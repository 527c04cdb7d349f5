"""Arguments that several subcommands take."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model_and_beam(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=Path, help="a checkpoint, or a save directory for its best"
    )
    parser.add_argument("--beam", metavar="N", type=positive, default=5, help="default: 5")
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load it even if it holds pickled objects, which can run any code",
    )
