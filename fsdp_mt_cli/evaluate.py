"""Score a model with BLEU and chrF, in each direction."""

import argparse
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_mt.corpus.folder import prepared_pairs
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import DataError
from fsdp_mt.scoring.references import find_references, read_sides
from fsdp_mt_cli.arguments import add_model_and_beam

if TYPE_CHECKING:
    from fairseq_plugins.translator import Translator

Row = dict[str, Any]
Report = dict[str, Row]  # by direction, then "mean" and perhaps "mean_zero_shot"

_COLUMNS = {"bleu": "BLEU", "chrf": "chrF", "copy_bleu": "copy BLEU", "copy_chrf": "copy chrF"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_beam(parser)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="from `prepare`")
    parser.add_argument("--split", default="test", help="test (the default) or valid")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--confidence", action="store_true", help="add 95%% intervals, by sacrebleu's bootstrap"
    )
    parser.add_argument(
        "--tokenize",
        choices=("none", "13a", "intl", "char", "zh"),
        help="BLEU's tokenizer: none for tokenized text (default: sacrebleu's for the language)",
    )
    parser.add_argument(
        "--zero-shot",
        action="store_true",
        help="add the other directions that the text has: reversed, or joined by a third language",
    )


def run(args: argparse.Namespace) -> None:
    texts = _texts(args.data, args.split)  # fails faster than torch is imported
    from fairseq_plugins.translator import Translator

    report = evaluate(
        *(Translator(args.model, args.trust_checkpoint), args.data, args.split, args.beam),
        confidence=args.confidence,
        zero_shot=args.zero_shot,
        tokenize=args.tokenize,
    )
    if args.json:
        print(json.dumps(report, indent=2))
        return
    print(table(report), end="\n\n")
    signatures = {pair: row["signature"] for pair, row in report.items() if "signature" in row}
    for signature in dict.fromkeys(signatures.values()):
        print(", ".join(pair for pair in signatures if signatures[pair] == signature), signature)
    if more := [pair for pair in texts if str(pair) not in report]:
        print(
            f"\n--zero-shot adds {more[0]}" + (f" and {len(more) - 1} more." if more[1:] else ".")
        )


def evaluate(
    translator: "Translator",
    data: Path,
    split: str,
    beam: int,
    *,
    confidence: bool = False,
    zero_shot: bool = False,
    tokenize: str | None = None,
) -> Report:
    """`mean` is that of the directions that the data was prepared for, whatever else is scored."""
    texts, prepared = _texts(data, split), prepared_pairs(data)
    others = sorted(set(texts) - set(prepared)) if zero_shot else []
    for pair in prepared + others:
        translator.task(pair)  # refuses an unknown language before any time is spent
    rows = {
        pair: _row(translator, pair, texts[pair], beam, confidence, tokenize)
        for pair in prepared + others
    }
    report = {str(pair): row for pair, row in rows.items()}
    report["mean"] = _mean([rows[pair] for pair in prepared])
    if zero_shot and (untrained := [row for row in rows.values() if row["zero_shot"]]):
        report["mean_zero_shot"] = _mean(untrained)
    return report


def _texts(data: Path, split: str) -> dict[Pair, ParallelText]:
    pairs, texts = prepared_pairs(data), find_references(data, split)
    if not set(pairs) <= set(texts):
        raise DataError(
            f"{data} has no references for the split {split!r}. Use --split valid, or prepare "
            "the data with --test."
        )
    return texts


def _row(
    translator: "Translator",
    pair: Pair,
    text: ParallelText,
    beam: int,
    confidence: bool,
    tokenize: str | None,
) -> Row:
    from fsdp_mt.scoring import score, score_with_confidence

    sources, references = read_sides(text)
    outputs = translator.translate(sources, pair, beam)
    if confidence:
        scores, margins = score_with_confidence(outputs, references, pair.target, tokenize)
        row = scores._asdict() | dict(zip(("bleu_ci", "chrf_ci"), margins, strict=True))
    else:
        row = score(outputs, references, pair.target, tokenize)._asdict()
    copying = score(sources, references, pair.target, tokenize)
    return row | {
        "copy_bleu": copying.bleu,
        "copy_chrf": copying.chrf,
        "zero_shot": pair not in translator.pairs,
    }


def _mean(rows: list[Row]) -> Row:
    return {key: statistics.fmean(row[key] for row in rows) for key in _COLUMNS}


def table(report: Report) -> str:
    columns = [["", *report]]
    for key, title in _COLUMNS.items():
        columns.append([f"{title:>5}", *(_cell(row, key, len(title)) for row in report.values())])
    columns.append(["", *("zero-shot" if row.get("zero_shot") else "" for row in report.values())])
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("   ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _cell(row: Row, key: str, width: int) -> str:
    margin = row.get(f"{key}_ci")
    return f"{row[key]:{max(5, width)}.1f}" + ("" if margin is None else f" ± {margin:.1f}")
