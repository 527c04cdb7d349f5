"""Takes lines one by one, and gives their translations or scores in order.

A line's batch depends only on its window: so many lines, counted from the input's first. So the
results are the same for any number of ranks, and wherever a run was resumed.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fsdp_mt.corpus.text import error_at
from fsdp_mt.errors import DataError
from fsdp_mt.translation.backend import Backend, Batch, Direction, Found, Hypothesis, Part
from fsdp_mt.translation.batches import (
    BATCH_TOKENS,
    longest_translation,
    needed_room,
    sort_into_batches,
)
from fsdp_mt.translation.line_parts import Line, LineSplitter, Translation
from fsdp_mt.translation.search_options import DEFAULT_BEAM, SearchOptions

logger = logging.getLogger(__name__)

WINDOW = 2000

Progress = Callable[[int], object]  # takes a number of lines that are done


class Request(NamedTuple):
    source: str
    prefix: str = ""
    terms: Sequence[str] = ()


class Batching(NamedTuple):
    window: int = WINDOW
    tokens: int = BATCH_TOKENS


class _Job:
    def __init__(
        self, backend: Backend, direction: Direction, batching: Batching, by_sentence: bool
    ) -> None:
        backend.check(direction)
        self.next_line = 0  # counted from 0. A run that resumes sets it
        self._backend, self._direction, self._batching = backend, direction, batching
        self._limits = backend.limits(direction)
        self._splitter = LineSplitter(
            backend.subwords, backend.tags, direction, self._limits.source, by_sentence
        )
        self._lines: list[Line] = []

    def _run(
        self, work: Callable[[list[Batch]], Iterator[Found]], tokens: int, progress: Progress
    ) -> Iterator[tuple[Line, Found]]:
        lines, self._lines = self._lines, []
        parts = [part for line in lines for part in line.parts]
        windows = itertools.groupby(parts, lambda part: part.key[0] // self._batching.window)
        batches = [batch for _, own in windows for batch in sort_into_batches(own, tokens)]
        progress(sum(not line.sentences for line in lines))
        found: dict[tuple[int, int], list[Hypothesis]] = {}
        for batch, own in zip(batches, work(batches) if batches else (), strict=True):
            found.update(zip((part.key for part in batch), own, strict=True))
            progress(sum(part.key[1] == 0 for part in batch))
        return ((line, [found[part.key] for part in line.parts]) for line in lines)


class TranslationJob(_Job):
    """Args:
    name: of the input, for errors.
    scored: whether the translations' scores are wanted.
    """

    def __init__(
        self,
        backend: Backend,
        direction: Direction,
        options: SearchOptions,
        batching: Batching,
        name: str,
        scored: bool,
    ) -> None:
        backend.check_search(options, has_terms=False)
        super().__init__(backend, direction, batching, options.split_sentences)
        self._options, self._name, self._scored = options, name, scored

    def add(self, request: Request) -> None:
        line = self._splitter.split(self.next_line, request.source)
        if line.sentences:
            first = line.sentences[0][0]
            if request.prefix or request.terms:
                split = self._splitter.target_pieces
                terms = list(filter(None, map(split, request.terms)))
                first = first._replace(target=split(request.prefix), terms=terms)
            self._check(first, len(line.parts))
            line.sentences[0][0] = first
        self._lines.append(line)
        self.next_line += 1

    def _check(self, part: Part, count: int) -> None:
        if part.terms:
            self._backend.check_search(self._options, has_terms=True)
            if self._options.sampling:
                raise self._error(part, "has terms, which need a beam search. Drop --sampling.")
            if count > 1:
                raise self._error(
                    part,
                    f"has terms, but is translated in {count} parts. Give each sentence a line "
                    "and terms of its own.",
                )
        for piece in itertools.chain(part.target, *part.terms):
            if not self._backend.can_write(piece):
                raise self._error(
                    part, f"has a prefix or a term with {piece!r}, which the model lacks."
                )
        needed = needed_room(part, self._options)
        if needed > (room := longest_translation(part, self._options, self._limits)):
            raise self._error(
                part,
                f"needs {needed} tokens for its prefix, its terms or --min-length, but its "
                f"translation may have only {room}.",
            )

    def flush(self, progress: Progress = int) -> Iterator[list[Translation]]:
        """The `nbest` translations of each line that has been added since the last call."""
        options, count, cut_off = self._options, len(self._lines), []
        tokens = self._batching.tokens * DEFAULT_BEAM // max(options.width, DEFAULT_BEAM)

        def search(batches: list[Batch]) -> Iterator[Found]:
            return self._backend.search(batches, self._direction, options, self._scored)

        for line, found in self._run(search, tokens, progress):
            if not all(found):
                cause = "its terms and the search's limits" if line.parts[0].terms else "NaN"
                raise self._error(
                    line.parts[0],
                    f"has no translation, because of {cause}. Loosen --no-repeat-ngram and the "
                    "lengths, or if the model computes NaN, use --precision fp32.",
                )
            places = range(min(options.nbest, max(map(len, found), default=1)))
            chosen = ([own[min(place, len(own) - 1)] for own in found] for place in places)
            translations = [self._splitter.join(line, each) for each in chosen]
            if translations[0].cut:
                cut_off.append(line)
            yield translations
        self._splitter.warn_of_cuts(cut_off, count)

    def _error(self, part: Part, problem: str) -> DataError:
        return error_at(self._name, part.key[0] + 1, problem)


class ScoringJob(_Job):
    def __init__(self, backend: Backend, direction: Direction, batching: Batching) -> None:
        super().__init__(backend, direction, batching, by_sentence=False)

    def add(self, texts: Sequence[str]) -> None:
        source, target = self._splitter.pieces(texts[0]), self._splitter.target_pieces(texts[1])
        fits = len(source) <= self._limits.source and len(target) <= self._limits.target
        part = Part((self.next_line, 0), source, target)
        self._lines.append(Line(texts[0], [[part]] if fits else []))
        self.next_line += 1

    def flush(self, progress: Progress = int) -> Iterator[Hypothesis | None]:
        """One for each pair that has been added since the last call. None if it is too long."""
        count, too_long = len(self._lines), []

        def score(batches: list[Batch]) -> Iterator[Found]:
            return self._backend.score(batches, self._direction)

        for line, found in self._run(score, self._batching.tokens, progress):
            if not found:
                too_long.append(line.text)
            yield found[0][0] if found else None
        if too_long:
            logger.warning(
                "%d of %d pairs are too long for the model, and get no score. The first is %r.",
                *(len(too_long), count, too_long[0][:60]),
            )
