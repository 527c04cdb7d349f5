"""Score a model with BLEU and chrF, in each direction."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_mt_cli.arguments import add_model_and_beam

if TYPE_CHECKING:
    from fsdp_mt.scoring.evaluation import ScoreReport, ScoreRow

_COLUMNS = {"bleu": "BLEU", "chrf": "chrF", "copy_bleu": "copy BLEU", "copy_chrf": "copy chrF"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_beam(parser)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="from `prepare`")
    parser.add_argument("--split", default="test", help="test (the default) or valid")
    parser.add_argument("--tag", metavar="NAME", help="give each source the tag of this corpus")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--confidence", action="store_true", help="add 95%% intervals, by sacrebleu's bootstrap"
    )
    parser.add_argument(
        "--tokenize",
        choices=("none", "13a", "intl", "char", "zh"),
        help="BLEU's tokenizer: none for tokenized text (default: by the language's script)",
    )
    parser.add_argument(
        "--zero-shot",
        action="store_true",
        help="add the other directions that the text has: reversed, or joined by a third language",
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_mt.scoring.evaluation import evaluate, evaluation_texts

    texts = evaluation_texts(args.data, args.split)  # fails faster than torch is imported
    from fairseq_plugins.translator import Translator

    report = evaluate(
        *(Translator(args.model, args.trust_checkpoint), args.data, args.split, args.beam),
        confidence=args.confidence,
        zero_shot=args.zero_shot,
        tokenize=args.tokenize,
        tag=args.tag,
    )
    if args.json:
        print(json.dumps(report, indent=2))
        return
    print(score_table(report), end="\n\n")
    signatures = {pair: row["signature"] for pair, row in report.items() if "signature" in row}
    for signature in dict.fromkeys(signatures.values()):
        print(", ".join(pair for pair in signatures if signatures[pair] == signature), signature)
    if more := [pair for pair in texts if str(pair) not in report]:
        print(
            f"\n--zero-shot adds {more[0]}" + (f" and {len(more) - 1} more." if more[1:] else ".")
        )


def score_table(report: "ScoreReport") -> str:
    """A score's interval has a column of its own, so that the scores stay aligned."""
    from tabulate import tabulate

    rows = report.values()
    columns = [("", "left", list(report))]
    for key, title in _COLUMNS.items():
        columns.append((title, "right", [f"{row[key]:.1f}" for row in rows]))
        if any(margins := [_margin(row, key) for row in rows]):
            columns.append(("", "left", margins))
    columns.append(("", "left", ["zero-shot" if row.get("zero_shot") else "" for row in rows]))
    titles, alignment, cells = zip(*columns, strict=True)
    return tabulate(
        zip(*cells, strict=True), titles, "plain", colalign=alignment, disable_numparse=True
    )


def _margin(row: "ScoreRow", key: str) -> str:
    margin = row.get(f"{key}_ci")
    return "" if margin is None else f"± {margin:.1f}"
