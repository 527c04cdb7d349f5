"""A model's methods for lists of text, whichever library runs it."""

import logging
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import OptionError
from fsdp_mt.translation.backend import Backend, Direction
from fsdp_mt.translation.jobs import Batching, Request, ScoringJob, TranslationJob
from fsdp_mt.translation.line_parts import Translation
from fsdp_mt.translation.search_options import SearchOptions

logger = logging.getLogger(__name__)


class TextTranslator:
    """Attributes:
    languages: those that the model has tokens for.
    pairs: the directions that it was trained on.
    tags: the corpora that it has tags for.
    """

    def __init__(self, backend: Backend, batching: Batching | None = None) -> None:
        self._backend, self._batching = backend, batching or Batching()
        self.languages, self.pairs, self.tags = backend.languages, backend.pairs, backend.tags
        self._reported: set[Pair] = set()
        if backend.subwords is None:
            logger.warning(
                "The model has no subword model, so text must be tokenized as its data was."
            )

    def translate(
        self,
        lines: Iterable[str],
        pair: Pair | str,
        beam: int | None = None,
        tag: str | None = None,
        *,
        prefixes: Sequence[str] | None = None,
        terms: Sequence[Sequence[str]] | None = None,
        **options: Any,
    ) -> list[str]:
        """One translation for each line, in order. An empty line stays empty.

        Args:
            pair: the direction, like "en-de".
            tag: the corpus whose tag each line gets.
            prefixes: for each line, the text that its translation starts with.
            terms: for each line, the phrases that its translation must hold.
            options: those of the search, named as the command's flags are.
        """
        search = SearchOptions(beam, **options)
        if search.nbest > 1:
            raise OptionError("translate gives one text for each line. For nbest, call search.")
        found = self._search(_requests(lines, prefixes, terms), pair, tag, search, scored=False)
        return [translations[0].text for translations in found]

    def search(
        self,
        lines: Iterable[str],
        pair: Pair | str,
        beam: int | None = None,
        tag: str | None = None,
        *,
        prefixes: Sequence[str] | None = None,
        terms: Sequence[Sequence[str]] | None = None,
        **options: Any,
    ) -> list[list[Translation]]:
        """As `translate`, but each line gets its `nbest` translations, with their scores."""
        search = SearchOptions(beam, **options)
        return list(self._search(_requests(lines, prefixes, terms), pair, tag, search, scored=True))

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        pair: Pair | str,
        tag: str | None = None,
    ) -> list[float | None]:
        """Each target's mean log-probability for a token. None for a pair that is too long."""
        sources, targets = _listed(sources), _listed(targets)
        if len(sources) != len(targets):
            raise OptionError(f"There are {len(sources)} sources but {len(targets)} targets.")
        job = ScoringJob(self._backend, self.direction(pair, tag), self._batching)
        for texts in zip(sources, targets, strict=True):
            job.add(texts)
        return [each.log_prob / each.tokens if each else None for each in job.flush()]

    def _search(
        self,
        requests: list[Request],
        pair: Pair | str,
        tag: str | None,
        options: SearchOptions,
        scored: bool,
    ) -> Iterator[list[Translation]]:
        direction = self.direction(pair, tag)
        job = TranslationJob(self._backend, direction, options, self._batching, "the list", scored)
        for request in requests:
            job.add(request)
        return job.flush()

    def direction(self, pair: Pair | str, tag: str | None) -> Direction:
        """Raises if the model doesn't know a language or the tag."""
        if isinstance(pair, str):
            pair, *more = parse_pairs(pair)
            if more:
                raise OptionError(f"translate takes one direction, not {1 + len(more)}.")
        direction = Direction(Pair(*pair), tag)
        self._backend.check(direction)
        if pair not in self.pairs and pair not in self._reported:
            self._reported.add(pair)
            trained = textwrap.shorten(", ".join(map(str, self.pairs)), 200, placeholder=" ...")
            logger.warning("The model was trained on %s, but not on %s.", trained, direction.pair)
        return direction


def _listed(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("translate takes a list of lines, not one string. Pass [text].")
    return list(texts)


def _requests(
    lines: Iterable[str], prefixes: Sequence[str] | None, terms: Sequence[Sequence[str]] | None
) -> list[Request]:
    sources = _listed(lines)
    starts = [""] * len(sources) if prefixes is None else _listed(prefixes)
    phrases = [[]] * len(sources) if terms is None else list(map(_listed, terms))
    for name, values in (("prefixes", starts), ("terms", phrases)):
        if len(values) != len(sources):
            raise OptionError(f"{name} has {len(values)} entries, for {len(sources)} lines.")
    return list(map(Request, sources, starts, phrases))
