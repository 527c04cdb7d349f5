"""Turn parallel text into training data."""

import argparse
import json
import math
import signal
from pathlib import Path
from typing import Any

from fsdp_mt.corpus.folder import CORPUS_NAME, MAIN_CORPUS
from fsdp_mt.corpus.preparation.prepare_options import REASONS, Fate, FilterOptions, SubwordOptions
from fsdp_mt.errors import OptionError
from fsdp_mt_cli.arguments import PATH_HELP, add_layout, layout_of, positive

_CORPORA = {
    "train": f"{PATH_HELP}. Without it, --model or --spm makes a folder to evaluate on",
    "valid": "validation corpora (default: hold out up to 1,000 training pairs a direction)",
    "test": "test corpora",
}
_OF_VOCABULARY = (
    *("vocab_size", "spm", "model", "new_pieces"),
    *("trust_checkpoint", "temperature", "sample_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layout(parser)
    for split, text in _CORPORA.items():
        parser.add_argument(
            f"--{split}",
            metavar="PATH",
            nargs="+",
            action="extend",
            help=text,
        )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="a new folder, or one to --add to"
    )
    parser.add_argument(
        "--corpus",
        metavar="NAME",
        type=_corpus_name,
        default=MAIN_CORPUS,
        help="the name by which a run weights or tags this text (default: %(default)s)",
    )
    parser.add_argument(
        "--add",
        action="store_true",
        help="put a corpus or a direction into the data folder at --out, with its vocabulary",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a data folder at --out, or with --add just the splits and directions given",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--workers", metavar="N", type=positive, help="default: one for each core")
    _add_filters(parser.add_argument_group("filters of the training pairs"))
    _add_vocabulary(parser.add_argument_group("subwords"))


def _add_filters(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--max-length",
        metavar="N",
        type=positive,
        default=FilterOptions.max_length,
        help="characters in a sentence, where a Chinese one counts as 3 (default: %(default)s)",
    )
    group.add_argument(
        "--max-ratio",
        metavar="R",
        type=_at_least_one,
        default=FilterOptions.max_ratio,
        help="the longer side's length over the shorter one's (default: %(default)s)",
    )
    group.add_argument(
        "--keep",
        metavar="FILTER",
        nargs="+",
        action="extend",
        default=[],
        choices=[reason.key for reason in REASONS],
        help="turn filters off: %(choices)s",
    )


def _add_vocabulary(group: argparse._ArgumentGroup) -> None:
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--vocab-size",
        metavar="N",
        type=positive,
        help=f"at most (default: {SubwordOptions.size})",
    )
    either.add_argument("--spm", metavar="MODEL", type=Path, help="your own sentencepiece model")
    either.add_argument(
        "--model",
        metavar="MODEL",
        type=Path,
        help="take the vocabulary of a model to finetune, and extend it to any new language",
    )
    group.add_argument(
        "--new-pieces",
        metavar="N",
        type=positive,
        help="with --model: learn up to so many subwords for its new languages "
        "(default: only their characters)",
    )
    group.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load that model even if it holds pickled objects, which can run any code",
    )
    group.add_argument(
        "--temperature",
        metavar="T",
        type=_at_least_one,
        help="1 samples languages by their size, and more evens them out "
        f"(default: {SubwordOptions.temperature})",
    )
    group.add_argument(
        "--sample-size",
        metavar="N",
        type=positive,
        help="the most sentences to learn from (default: 250,000, or 10 a piece if that is more)",
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_mt.corpus.preparation.report import as_text

    if not (args.train or args.valid or args.test):
        raise OptionError("No corpus is given. Name one with --train, --valid or --test.")
    if args.add:
        _refuse_vocabulary(args)
    vocabulary = None if args.add else _vocabulary(args)
    # A scheduler's SIGTERM then removes the unfinished folder, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = _write(args, vocabulary)
    finally:
        signal.signal(signal.SIGTERM, before)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(as_text(report))
        done = f"Added to the corpus {args.corpus} of" if args.add else "Wrote"
        print(f"{done} {args.out}, with a vocabulary of {report['vocabulary']:,}.")


def _write(args: argparse.Namespace, vocabulary: SubwordOptions | None) -> dict[str, Any]:
    from fsdp_mt.corpus.additions.add_corpus import add
    from fsdp_mt.corpus.preparation.build_folder import prepare

    text = layout_of(args), {split: getattr(args, split) for split in _CORPORA}, args.out
    filters_off = [Fate[key.upper()] for key in args.keep]
    filters = FilterOptions(args.max_length, args.max_ratio, filters_off)
    more = {"corpus": args.corpus, "overwrite": args.overwrite, "worker_count": args.workers}
    if vocabulary:
        return prepare(*text, vocabulary, filters, **more)
    return add(*text, filters, **more)


def _refuse_vocabulary(args: argparse.Namespace) -> None:
    if flags := [f"--{name.replace('_', '-')}" for name in _OF_VOCABULARY if getattr(args, name)]:
        raise OptionError(
            f"--add takes the vocabulary of {args.out}. Leave out {' and '.join(flags)}."
        )


def _vocabulary(args: argparse.Namespace) -> SubwordOptions:
    if not (args.train or args.model or args.spm):
        raise OptionError(
            "Without --train, there is no text to learn subwords from. Add --train, or take a "
            "model's subwords with --model or --spm."
        )
    base = None
    if args.spm and (args.spm.is_dir() or args.spm.suffix == ".pt"):
        args.model, args.spm = args.spm, None
    if args.new_pieces and not (args.model and args.train):
        raise OptionError(
            "--new-pieces adds to the subwords of a --model, and learns from --train. Give both."
        )
    if args.model:
        from fairseq_plugins.finetuning.base_model import vocabulary_of_model

        base = vocabulary_of_model(args.model, args.trust_checkpoint)
    size = args.vocab_size or SubwordOptions.size
    temperature = args.temperature or SubwordOptions.temperature
    return SubwordOptions(args.spm, size, temperature, args.sample_size, base, args.new_pieces)


def _corpus_name(text: str) -> str:
    if not CORPUS_NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of letters, digits and underscores")
    return text


def _at_least_one(text: str) -> float:
    try:
        if 1 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 1 or more")
