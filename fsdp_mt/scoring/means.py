"""Averages over directions: over all of them, and by source and by target language."""

import statistics
from collections.abc import Mapping, Sequence

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.scoring.scorer import ScoreRow

_AVERAGED = (
    *("bleu", "chrf", "copy_bleu", "copy_chrf", "chrfpp", "spbleu"),
    *("length_ratio", "wrong_language", "ref_wrong_language"),
)


def means_of(rows: Mapping[Pair, ScoreRow]) -> ScoreRow:
    """Those by language are nested, because programs take a report's other keys for directions."""
    means = _mean(list(rows.values()))
    for side, key in enumerate(("by_source", "by_target")):
        groups: dict[str, list[ScoreRow]] = {}
        for pair, row in rows.items():
            groups.setdefault(pair[side], []).append(row)
        means[key] = {language: _mean(group) for language, group in groups.items()}
    return means


def _mean(rows: Sequence[ScoreRow]) -> ScoreRow:
    mean: ScoreRow = {}
    for key in filter(rows[0].__contains__, _AVERAGED):
        known = [row[key] for row in rows if row[key] is not None]
        mean[key] = statistics.fmean(known) if known else None
    if "against" in rows[0]:
        mean["against"] = _mean([row["against"] for row in rows])
    return mean
