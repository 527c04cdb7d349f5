"""Mends `fairseq-preprocess` and `fairseq-score`, which are run without a user dir.

Each function takes the module that was just imported.
"""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def index_large_files(indexed_dataset: Any) -> None:
    """The workers' sentence lengths are int32. In NumPy 2 so is their sum, which wraps at 2 GiB."""
    builder = indexed_dataset.MMapIndexedDatasetBuilder
    stock_finalize = builder.finalize

    @functools.wraps(stock_finalize)
    def finalize(self: Any, index_file: str) -> None:
        self._sizes = list(map(int, self._sizes))
        stock_finalize(self, index_file)

    builder.finalize = finalize


def score_in_every_mode(score: Any) -> None:
    """`--sentence-bleu` calls fairseq's scorer, and `--sacrebleu` sacreBLEU, in an outdated way."""
    bleu, stock_main = score.bleu, score.cli_main

    def build_scorer(*args: Any) -> Any:
        if len(args) == 3:
            args = (bleu.BleuConfig(**dict(zip(("pad", "eos", "unk"), args, strict=True))),)
        return bleu.Scorer(*args)

    def cli_main() -> None:
        args = score.get_parser().parse_args()
        if args.sacrebleu:
            print(args)
            print(_sacrebleu(args.sys, args.ref, args.ignore_case))
        else:
            stock_main()

    score.bleu = SimpleNamespace(BleuConfig=bleu.BleuConfig, Scorer=build_scorer)
    score.cli_main = cli_main


def _sacrebleu(system: str, reference: str, lowercase: bool) -> str:
    import sacrebleu

    outputs, references = _lines(system), _lines(reference)
    if len(outputs) != len(references):  # sacreBLEU would score the shorter part
        raise SystemExit(
            f"fairseq-score: The system output has {len(outputs):,} lines, but {reference} has "
            f"{len(references):,}."
        )
    return str(sacrebleu.corpus_bleu(outputs, [references], lowercase=lowercase).format())


def _lines(path: str) -> list[str]:
    if path == "-":
        return list(sys.stdin)
    try:
        with Path(path).open(encoding="utf-8") as file:
            return list(file)
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"fairseq-score: Can't read {path}: {error}") from error
