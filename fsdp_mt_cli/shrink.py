"""Make a smaller model: with only the pieces and languages of some data, or with fewer layers."""

import argparse
from pathlib import Path

from fsdp_mt.corpus.folder import data_folders
from fsdp_mt.errors import OptionError
from fsdp_mt_cli.arguments import check_new_folder, positive

_SIDES = ("encoder", "decoder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a checkpoint, or a save directory for its best")
    add("--out", metavar="DIR", type=Path, required=True, help="a new folder")
    add(
        "--data",
        metavar="DIR",
        help="keep the pieces and languages of this folder from `prepare --model MODEL`",
    )
    for side in _SIDES:
        add(f"--{side}-layers", metavar="N", type=positive, help="keep so many, evenly spaced")
    add(
        "--trust-checkpoint",
        action="store_true",
        help="load it even if it holds pickled objects, which can run any code",
    )


def run(args: argparse.Namespace) -> None:
    out, data = args.out, data_folders(args.data)
    layers = {side: count for side in _SIDES if (count := getattr(args, f"{side}_layers"))}
    if not (data or layers):
        raise OptionError("Say what to keep, with --data, --encoder-layers or --decoder-layers.")
    check_new_folder(out)
    from tabulate import tabulate

    from fairseq_plugins.conversion.shrinking import evenly_spaced, shrink

    before, after = shrink(args.model, out, data, layers, args.trust_checkpoint)
    rows = [
        (name.replace("_", " "), f"{old:,}", f"{new:,}", f"{1 - new / old:.1%}")
        for name, old, new in zip(before._fields, before, after, strict=True)
    ]
    titles, alignment = ("", "before", "after", "saved"), ("left", "right", "right", "right")
    print(tabulate(rows, titles, "plain", colalign=alignment, disable_numparse=True))
    for side, count in layers.items():
        kept = evenly_spaced(getattr(before, f"{side}_layers"), count)
        print(f"Kept of the {side}'s layers, counted from 0: {', '.join(map(str, kept))}.")
    print(f"Wrote {out}. It is a MODEL for translate, evaluate, export and finetuning.")
    if after[-2:] != before[-2:]:
        print("It has lost layers, so it translates badly until it is trained.")
    if after.symbols != before.symbols:
        print(f"Its ids are new. To train it, prepare the data again with --model {out}.")
