"""Splits a line into the parts that a model takes, and joins their translations."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsdp_mt.corpus.languages import language_and_script
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.translation.backend import Direction, Hypothesis, Part

logger = logging.getLogger(__name__)

_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f\u061f\u0964")  # also CJK, Arabic and Devanagari
_WORD_START = "\u2581"
_NO_SPACE_BETWEEN_SENTENCES = {"hani", "hans", "hant", "hanb", "jpan", "hira", "kana", "hrkt"}


class Translation(NamedTuple):
    text: str
    score: float  # the mean log-probability of a token, in nats
    cut: bool  # a length limit ended it, and not the model


class Line(NamedTuple):
    text: str
    sentences: list[list[Part]]  # an empty line has none

    @property
    def parts(self) -> list[Part]:
        return [part for sentence in self.sentences for part in sentence]


class LineSplitter:
    """Args:
    room: the most pieces that a part may have.
    by_sentence: whether each sentence of a line is translated by itself.
    """

    def __init__(
        self,
        subwords: Subwords | None,
        tags: Sequence[str],
        direction: Direction,
        room: int,
        by_sentence: bool = False,
    ) -> None:
        self._subwords, self._room, self._by_sentence = subwords, room, by_sentence
        self._tags = set(map(tag_symbol, tags))
        self._pair, self._space = direction.pair, " "
        if by_sentence:
            self._language = language_and_script(direction.pair.source)[0]
            if language_and_script(direction.pair.target)[1] in _NO_SPACE_BETWEEN_SENTENCES:
                self._space = ""

    def pieces(self, text: str) -> list[str]:
        return self._subwords.encode_line(text) if self._subwords else self._words(text)

    def target_pieces(self, text: str) -> list[str]:
        return self._subwords.target.encode_line(text) if self._subwords else self._words(text)

    def _words(self, text: str) -> list[str]:
        return ["<unk>" if word in self._tags else word for word in text.split()]

    def split(self, number: int, text: str) -> Line:
        sentences, count = [], 0
        for pieces in filter(None, map(self.pieces, self._sentences(text))):
            if len(pieces) > self._room:
                logger.warning(
                    "%r... has %d tokens, and the model takes %d. It is translated in parts.",
                    *(text[:30], len(pieces), self._room),
                )
            stretches = enumerate(cut(pieces, self._room), count)
            sentences.append([Part((number, n), stretch) for n, stretch in stretches])
            count += len(sentences[-1])
        return Line(text, sentences)

    def _sentences(self, text: str) -> list[str]:
        if not self._by_sentence:
            return [text]
        import sentencex

        return list(sentencex.segment(self._language, text))

    def join(self, line: Line, chosen: Sequence[Hypothesis]) -> Translation:
        """`chosen` has a hypothesis for each of the line's parts."""
        texts, each = [], iter(chosen)
        for sentence in line.sentences:
            pieces = [piece for _ in sentence for piece in next(each).pieces]
            texts.append(self._subwords.decode(pieces) if self._subwords else " ".join(pieces))
        tokens = sum(hypothesis.tokens for hypothesis in chosen)
        return Translation(
            self._space.join(filter(None, texts)),
            sum(hypothesis.log_prob for hypothesis in chosen) / (tokens or 1),
            any(hypothesis.is_cut for hypothesis in chosen),
        )

    def warn_of_cuts(self, cut_off: Sequence[Line], count: int) -> None:
        """One warning for those of `count` lines whose translation a length limit has ended."""
        if cut_off:
            logger.warning(
                "A length limit cut off %d of %d translations into %s. The first is that of %r.",
                *(len(cut_off), count, self._pair.target, cut_off[0].text[:60]),
            )


def cut(pieces: list[str], limit: int) -> Iterator[list[str]]:
    """Parts of at most `limit` pieces, which end with a sentence, or else a word, if they can."""

    def fitness(end: int) -> tuple[bool, bool, int]:
        last, starts_word = pieces[end - 1], pieces[end].startswith(_WORD_START)
        # A full stop inside a word is part of a number or an address. CJK has no spaces.
        ends_sentence = last.endswith(_SENTENCE_ENDS) and (starts_word or not last[-1].isascii())
        return ends_sentence, starts_word, end

    start = 0
    while len(pieces) - start > limit:
        end = max(range(start + limit // 2 + 1, start + limit + 1), key=fitness)
        yield pieces[start:end]
        start = end
    if pieces:
        yield pieces[start:]
