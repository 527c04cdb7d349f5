"""Convert a model of transformers or of stock fairseq, to translate with or to finetune."""

import argparse
from pathlib import Path

from fsdp_mt.errors import OptionError
from fsdp_mt_cli.arguments import check_new_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="M2M-100, NLLB, mBART or OPUS-MT as a folder or a hub name; or a fairseq checkpoint",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder")
    group = parser.add_argument_group("for a fairseq checkpoint (default: found beside it)")
    group.add_argument(
        "--dict",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="its dictionary. Give it twice if the source's and the target's differ",
    )
    group.add_argument("--spm", metavar="FILE", type=Path, help="its sentencepiece model")
    group.add_argument(
        "--langs",
        metavar="LIST",
        help="its languages in the order of their tokens, like en,de, or a file of them. "
        "For OPUS-MT, its directions, like de-en,fr-en",
    )
    group.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load it even if it holds pickled objects, which can run any code",
    )


def run(args: argparse.Namespace) -> None:
    out = args.out
    check_new_folder(out)
    if len(args.dict) > 2:
        raise OptionError("--dict takes one dictionary, or the source's and then the target's.")
    from fairseq_plugins.conversion.importing import import_model
    from fairseq_plugins.conversion.importing.fairseq_files import Companions

    given = Companions(args.dict, args.spm, args.langs)
    print(*import_model(args.source, out, given, args.trust_checkpoint), sep="\n")
    print(f"Wrote {out}. It is a MODEL for translate, evaluate, export and finetuning.")
