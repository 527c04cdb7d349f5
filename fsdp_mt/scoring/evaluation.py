"""Translates test sets with a model, and perhaps with a second one, and scores each direction."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import FsdpMtError
from fsdp_mt.scoring.means import means_of
from fsdp_mt.scoring.references import EvalSet, folder_sets
from fsdp_mt.scoring.result_files import SavedTranslations
from fsdp_mt.scoring.scorer import Scorer, ScoreRow
from fsdp_mt.translation.search_options import SearchOptions

ScoreReport = dict[str, ScoreRow]  # by direction, then "mean" and perhaps "mean_zero_shot"


class TranslationModel(Protocol):
    @property
    def pairs(self) -> Sequence[Pair]:
        """The directions that it was trained on."""

    def direction(self, pair: Pair, tag: str | None) -> object:
        """Raises if the model doesn't know one of the languages, or the tag."""

    def translate(
        self, lines: Iterable[str], pair: Pair, *, tag: str | None, **options: Any
    ) -> list[str]: ...


ModelLoader = Callable[[], contextlib.AbstractContextManager[TranslationModel]]


class _Translated(NamedTuple):
    pair: Pair
    lines: list[str]
    zero_shot: bool


@dataclass(frozen=True)
class Evaluation:
    sets: Mapping[Pair, EvalSet]
    scorer: Scorer
    search: SearchOptions
    tag: str | None = None
    saved: SavedTranslations | None = None
    mean_zero_shot: bool = False

    def run(self, load: ModelLoader, load_against: ModelLoader | None = None) -> ScoreReport:
        """Only one model is loaded at a time."""
        if load_against is None:
            return self._report({own.pair: self._row(own) for own in self._own(load)})
        self._check_against(load_against)
        translated = {own.pair: own for own in self._own(load)}
        rows = {}
        for other in self._translations(load_against):
            if self.saved:
                self.saved.keep_against(other.pair, other.lines)
            rows[other.pair] = self._row(translated.pop(other.pair), other)
        return self._report(rows)

    def _check_against(self, load: ModelLoader) -> None:
        """Loading it twice costs less than learning of its fault after the first model's work."""
        try:
            with self._checked(load):
                pass
        except FsdpMtError as error:
            raise type(error)(f"--against: {error}") from error

    def _own(self, load: ModelLoader) -> Iterator[_Translated]:
        for own in self._translations(load):
            if self.saved:
                self.saved.keep(own.pair, self.sets[own.pair], own.lines)
            yield own

    def _translations(self, load: ModelLoader) -> Iterator[_Translated]:
        with self._checked(load) as model:
            for pair, test in self.sets.items():
                lines = model.translate(test.sources, pair, tag=self.tag, **asdict(self.search))
                yield _Translated(pair, lines, pair not in model.pairs)

    @contextlib.contextmanager
    def _checked(self, load: ModelLoader) -> Iterator[TranslationModel]:
        """What the model lacks is refused before any time is spent."""
        gc.collect()  # reference cycles hold the last model's weights
        with load() as model:
            for pair in self.sets:
                model.direction(pair, self.tag)
            yield model

    def _row(self, own: _Translated, other: _Translated | None = None) -> ScoreRow:
        baseline = other.lines if other else None
        row = self.scorer.row(self.sets[own.pair], own.pair.target, own.lines, baseline)
        row["zero_shot"] = own.zero_shot
        if other:
            row["against"]["zero_shot"] = other.zero_shot
        return row

    def _report(self, rows: dict[Pair, ScoreRow]) -> ScoreReport:
        report = {str(pair): row for pair, row in rows.items()}
        report["mean"] = means_of({p: row for p, row in rows.items() if self.sets[p].in_mean})
        untrained = {pair: row for pair, row in rows.items() if row["zero_shot"]}
        if self.mean_zero_shot and untrained:
            report["mean_zero_shot"] = means_of(untrained)
        return report


def evaluate(translator: TranslationModel, data: Path, split: str, beam: int) -> ScoreReport:
    """BLEU and chrF of a loaded model, in the directions that a data folder was prepared for."""
    evaluation = Evaluation(folder_sets(data, split), Scorer(brief=True), SearchOptions(beam))
    return evaluation.run(lambda: contextlib.nullcontext(translator))
