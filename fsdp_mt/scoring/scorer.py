"""Every figure of one direction, as the sacrebleu command computes it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.scoring import tokenizer_for
from fsdp_mt.scoring.language_id import wrong_language
from fsdp_mt.scoring.references import EvalSet

ScoreRow = dict[str, Any]

_RESAMPLES = 1000  # as in `sacrebleu --confidence` and `--paired-bs`


class PieceTokenizer:
    """What sacrebleu's spm tokenizers do, with a model of the user's in place of a download."""

    def __init__(self, path: Path) -> None:
        model = Subwords.load(path).model
        # Not `Subwords.encode`, which changes tabs and spaces.
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.name = f"spm-{hashlib.sha256(model).hexdigest()[:8]}"

    def __call__(self, lines: Sequence[str]) -> list[str]:
        return [" ".join(self._processor.encode(line.rstrip(), out_type=str)) for line in lines]


class _Metric(NamedTuple):
    name: str
    metric: Any  # sacrebleu's, which holds the references
    prepare: Callable[[Sequence[str]], Sequence[str]] = list

    def score(self, lines: Sequence[str], resamples: int = 1) -> Any:
        return self.metric.corpus_score(self.prepare(lines), None, resamples)


@dataclass(frozen=True)
class Scorer:
    """The choice of figures."""

    tokenize: str | None = None  # BLEU's tokenizer; the default goes by the language
    confidence: bool = False
    pieces: PieceTokenizer | None = None  # for spBLEU
    brief: bool = False  # BLEU and chrF alone

    def row(
        self, test: EvalSet, language: str, outputs: list[str], baseline: list[str] | None = None
    ) -> ScoreRow:
        """With a `baseline`'s translations, it has their figures as "against", and p-values."""
        metrics = self._metrics(test.references, language)
        row = self._figures(metrics, outputs, language)
        signatures = {key: each.metric.get_signature() for key, each in metrics.items()}
        if baseline is not None:
            row["against"] = self._figures(metrics, baseline, language)
            for key, metric in metrics.items():
                row[f"{key}_p"], signatures[key] = _paired_bootstrap(metric, baseline, outputs)
        signed = {key: f"{metrics[key].name}|{text}" for key, text in signatures.items()}
        row["signature"] = f"{signed.pop('bleu')} {signed.pop('chrf')}"
        row |= {f"{key}_signature": text for key, text in signed.items()}
        row |= {f"copy_{key}": metrics[key].score(test.sources).score for key in ("bleu", "chrf")}
        if not self.brief:
            row["ref_wrong_language"] = wrong_language(test.references[0], language)
        return row

    def _metrics(self, references: list[list[str]], language: str) -> dict[str, _Metric]:
        tokenize = self.tokenize or tokenizer_for(language)
        metrics = {
            "bleu": _Metric("BLEU", BLEU(tokenize=tokenize, force=True, references=references)),
            "chrf": _Metric("chrF2", CHRF(references=references)),
        }
        if not self.brief:
            metrics["chrfpp"] = _Metric("chrF2++", CHRF(word_order=2, references=references))
        if self.pieces:
            bleu = BLEU(tokenize="none", force=True, references=list(map(self.pieces, references)))
            bleu.tokenizer_signature = self.pieces.name
            metrics["spbleu"] = _Metric("spBLEU", bleu, self.pieces)
        return metrics

    def _figures(self, metrics: dict[str, _Metric], lines: list[str], language: str) -> ScoreRow:
        resamples = _RESAMPLES if self.confidence else 1
        results = {key: metric.score(lines, resamples) for key, metric in metrics.items()}
        row = {key: result.score for key, result in results.items()}
        if self.confidence:
            row |= {f"{key}_ci": _margin(result) for key, result in results.items()}
        if not self.brief:
            row["length_ratio"] = float(results["bleu"].ratio)
            row["wrong_language"] = wrong_language(lines, language)
        return row


def _margin(result: Any) -> float:
    """sacrebleu gives the interval only as text, and none if every resample scores 0."""
    text = result.format(6, signature="nrefs:1", is_json=True)
    return json.loads(text).get("confidence_var", 0.0)


def _paired_bootstrap(
    metric: _Metric, baseline: list[str], outputs: list[str]
) -> tuple[float, Any]:
    """The p-value and its signature. One test can't hold two metrics that it calls BLEU."""
    systems = [("baseline", metric.prepare(baseline)), ("model", metric.prepare(outputs))]
    test = PairedTest(systems, {metric.name: metric.metric}, None, "bs", _RESAMPLES)
    signatures, results = test()
    ((name, signature),) = signatures.items()
    result: Any = results[name][1]
    return result.p_value, signature
