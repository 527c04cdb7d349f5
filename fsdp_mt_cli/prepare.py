"""Turn parallel text into training data."""

import argparse
from pathlib import Path

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt_cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pairs", required=True, help="directions, like en-de,en-fr")
    corpora = {
        "train": "prefixes: train finds train.en and train.de, or train.en-de.en and so on",
        "valid": "validation corpora (default: hold out up to 1,000 training pairs a direction)",
        "test": "test corpora",
    }
    for split, text in corpora.items():
        parser.add_argument(
            f"--{split}",
            metavar="PATH",
            type=Path,
            nargs="+",
            action="extend",
            required=split == "train",
            help=text,
        )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder")
    subwords = parser.add_mutually_exclusive_group()
    subwords.add_argument(
        "--vocab-size", metavar="N", type=positive, default=8000, help="at most (default: 8000)"
    )
    subwords.add_argument("--spm", metavar="MODEL", type=Path, help="your own sentencepiece model")


def run(args: argparse.Namespace) -> None:
    pairs = parse_pairs(args.pairs)
    from fairseq_plugins.prepare import prepare

    paths = {"train": args.train, "valid": args.valid, "test": args.test}
    summary = prepare(pairs, paths, args.out, args.vocab_size, args.spm)
    for split in summary.splits:
        note = f" ({split.dropped:,} with an empty side dropped)" if split.dropped else ""
        if split.name == "valid" and split.held_out_period:
            note = " (held out from train)"
        print(f"{split.name:<6}{split.pair!s:<12}{split.size:>12,} pairs{note}")
    print(f"Wrote {args.out}, with a vocabulary of {summary.pieces:,}.")
