"""Score a model with BLEU and chrF, in each direction."""

import argparse
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_mt.corpus.folder import prepared_pairs, raw_files
from fsdp_mt.corpus.parallel import ParallelText
from fsdp_mt.errors import DataError
from fsdp_mt_cli.arguments import add_model_and_beam

if TYPE_CHECKING:
    from fairseq_plugins.translator import Translator

Report = dict[str, dict[str, Any]]  # by direction, and "mean"

_COLUMNS = {"bleu": "BLEU", "chrf": "chrF", "copy_chrf": "chrF of copying the source"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_beam(parser)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="from `prepare`")
    parser.add_argument("--split", default="test", help="test (the default) or valid")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    prepared_pairs(args.data)  # fails faster than torch is imported
    from fairseq_plugins.translator import Translator

    report = evaluate(
        Translator(args.model, args.trust_checkpoint), args.data, args.split, args.beam
    )
    if args.json:
        print(json.dumps(report, indent=2))
        return
    print(table(report), end="\n\n")
    signatures = {pair: row["signature"] for pair, row in report.items() if pair != "mean"}
    for signature in dict.fromkeys(signatures.values()):
        print(", ".join(pair for pair in signatures if signatures[pair] == signature), signature)


def evaluate(translator: "Translator", data: Path, split: str, beam: int) -> Report:
    from fsdp_mt.scoring import score

    pairs = prepared_pairs(data)
    for pair in pairs:
        translator.task(pair)  # refuses an unknown language before any time is spent
        if not raw_files(data, split, pair)[0].is_file():
            raise DataError(
                f"{data} has no references for the split {split!r}. Use --split valid, or prepare "
                "the data with --test."
            )
    report: Report = {}
    for pair in pairs:
        sources, references = zip(*ParallelText(raw_files(data, split, pair)), strict=True)
        scores = score(translator.translate(sources, pair, beam), references, pair.target)
        copying = score(sources, references, pair.target)
        report[str(pair)] = scores._asdict() | {"copy_chrf": copying.chrf}
    mean = {key: statistics.fmean(row[key] for row in report.values()) for key in _COLUMNS}
    return report | {"mean": mean}


def table(report: Report) -> str:
    width = max(map(len, report))
    lines = [" " * width + "".join(f"   {title:>5}" for title in _COLUMNS.values())]
    for name, row in report.items():
        cells = (f"   {row[key]:>{max(5, len(title))}.1f}" for key, title in _COLUMNS.items())
        lines.append(name.ljust(width) + "".join(cells))
    return "\n".join(lines)
