"""Write a model, or the average of several, for fairseq, transformers or CTranslate2."""

import argparse
from pathlib import Path

from fsdp_mt.errors import OptionError
from fsdp_mt_cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        metavar="MODEL",
        type=Path,
        nargs="+",
        help="a checkpoint, or a save directory for its best. Several are averaged",
    )
    parser.add_argument("--format", choices=("fairseq",), required=True)
    parser.add_argument("--out", metavar="PATH", type=Path, required=True, help="a new folder")
    parser.add_argument(
        "--last",
        metavar="N",
        type=positive,
        help="average the last N numbered checkpoints of a save directory",
    )
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load them even if they hold pickled objects, which can run any code",
    )


def run(args: argparse.Namespace) -> None:
    out = args.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise OptionError(f"{out} exists already. Choose another --out.")
    from fairseq_plugins.exporting import export
    from fairseq_plugins.exporting.averaging import choose_checkpoints

    paths = choose_checkpoints(args.models, args.last)
    print("Averaging" if paths[1:] else "Exporting", *paths, flush=True)
    check = export(paths, args.format, out, trust=args.trust_checkpoint)
    print(f"Checked {check}\nWrote {out}. Its README.md shows how to translate with it.")
