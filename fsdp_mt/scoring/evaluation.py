"""Scores a model on a data folder's validation or test set, in each direction."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from fsdp_mt.corpus.folder import prepared_pairs, read_manifest
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import DataError
from fsdp_mt.scoring import score, score_with_confidence
from fsdp_mt.scoring.references import find_references, read_sides

ScoreRow = dict[str, Any]
ScoreReport = dict[str, ScoreRow]  # by direction, then "mean" and perhaps "mean_zero_shot"

_AVERAGED = ("bleu", "chrf", "copy_bleu", "copy_chrf")


class TranslationModel(Protocol):
    @property
    def pairs(self) -> Sequence[Pair]:
        """The directions that it was trained on."""

    def task(self, pair: Pair) -> object:
        """Raises if the model doesn't know one of the languages."""

    def translate(
        self, lines: Iterable[str], pair: Pair, beam: int, tag: str | None
    ) -> list[str]: ...


def evaluate(
    translator: TranslationModel,
    data: Path,
    split: str,
    beam: int,
    *,
    confidence: bool = False,
    zero_shot: bool = False,
    tokenize: str | None = None,
    tag: str | None = None,
) -> ScoreReport:
    """`mean` is that of the directions that the data was prepared for, whatever else is scored."""
    texts = evaluation_texts(data, split)
    prepared = [pair for pair in prepared_pairs(data) if pair in texts]  # an added one may lack it
    others = sorted(set(texts) - set(prepared)) if zero_shot else []
    for pair in prepared + others:
        translator.task(pair)  # refuses an unknown language before any time is spent
    rows = {
        pair: _row(translator, pair, texts[pair], beam, confidence, tokenize, tag)
        for pair in prepared + others
    }
    report = {str(pair): row for pair, row in rows.items()}
    report["mean"] = _mean([rows[pair] for pair in prepared])
    if zero_shot and (untrained := [row for row in rows.values() if row["zero_shot"]]):
        report["mean_zero_shot"] = _mean(untrained)
    return report


def evaluation_texts(data: Path, split: str) -> dict[Pair, ParallelText]:
    """Those of every direction that can be scored. Those prepared for the split must be there."""
    pairs, texts = read_manifest(data).pairs_of(split), find_references(data, split)
    if not (pairs and set(pairs) <= set(texts)):
        other, missing = ("test", "valid") if split == "valid" else ("valid", "test")
        raise DataError(
            f"{data} has no references for the split {split!r}. Use --split {other}, or prepare "
            f"the data with --{missing}."
        )
    return texts


def _row(
    translator: TranslationModel,
    pair: Pair,
    text: ParallelText,
    beam: int,
    confidence: bool,
    tokenize: str | None,
    tag: str | None,
) -> ScoreRow:
    sources, references = read_sides(text)
    outputs = translator.translate(sources, pair, beam, tag)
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


def _mean(rows: list[ScoreRow]) -> ScoreRow:
    return {key: statistics.fmean(row[key] for row in rows) for key in _AVERAGED}
