"""Write a model, or the average of several, for fairseq, transformers or CTranslate2."""

import argparse
import importlib.util
from pathlib import Path

from fsdp_mt.errors import OptionError
from fsdp_mt_cli.arguments import check_new_folder, positive

# Each format, which also names its extra, and the library that it is for.
_LIBRARIES = {"fairseq": "fairseq", "hf": "transformers", "ctranslate2": "ctranslate2"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        metavar="MODEL",
        type=Path,
        nargs="+",
        help="a checkpoint, or a save directory for its best. Several are averaged",
    )
    parser.add_argument("--format", choices=_LIBRARIES, required=True)
    parser.add_argument("--out", metavar="PATH", type=Path, required=True, help="a new folder")
    parser.add_argument(
        "--last",
        metavar="N",
        type=positive,
        help="average the last N numbered checkpoints of a save directory",
    )
    parser.add_argument("--int8", action="store_true", help="for ctranslate2: 8-bit weights")
    parser.add_argument(
        "--with-src-lang",
        action="store_true",
        help="for hf: a tokenizer that takes src_lang, and not the language's token as a text",
    )
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load them even if they hold pickled objects, which can run any code",
    )


def run(args: argparse.Namespace) -> None:
    out, library = args.out, _LIBRARIES[args.format]
    if args.int8 and args.format != "ctranslate2":
        raise OptionError(f"--int8 is for --format ctranslate2, and not {args.format}.")
    if args.with_src_lang and args.format != "hf":
        raise OptionError(f"--with-src-lang is for --format hf, and not {args.format}.")
    if not importlib.util.find_spec(library):
        raise OptionError(
            f"--format {args.format} needs {library}. Install it with `pip install {library}`, or "
            f"as fsdp-mt's extra [{args.format}]."
        )
    check_new_folder(out)
    from fairseq_plugins.conversion.exporting import export
    from fairseq_plugins.conversion.exporting.averaging import choose_checkpoints

    paths = choose_checkpoints(args.models, args.last)
    print("Averaging" if paths[1:] else "Exporting", *paths, flush=True)
    check = export(paths, args.format, out, args.int8, args.trust_checkpoint, args.with_src_lang)
    print(f"Checked {check}\nWrote {out}. Its README.md shows how to translate with it.")
