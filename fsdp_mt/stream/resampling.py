"""Subword regularization: another segmentation of each word, every time that it is read.

sentencepiece's own sampling can't be repeated in another process, whatever its seed. So it only
lists each word's best segmentations, and our generator draws one of them.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import sentencepiece

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError
from fsdp_mt.stream.sentence_files import Ragged

_SPACE = "\u2581"
_BEST = 16  # segmentations of a word
_LONGEST_WORD = 4  # pieces. It cuts text without spaces into stretches that are sampled apart
_CACHED_WORDS = 2**15

_Word = tuple[int, ...]


class Resampler:
    """Draws a segmentation with a probability in proportion to its likelihood to the power alpha.

    Args:
        symbols: the dictionary's, in the order of their ids.
    """

    def __init__(self, model: bytes, symbols: Sequence[str], alpha: float) -> None:
        self._arguments = model, symbols, alpha
        subwords = Subwords(model)
        proto = subwords.proto()
        if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
            raise OptionError(
                "--subword-sampling needs a unigram model, such as `fsdp-mt prepare` trains, "
                "because only that ranks segmentations. This data's is of another kind."
            )
        verbatim = subwords.verbatim().model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=verbatim)
        ids = {symbol: number for number, symbol in enumerate(symbols)}
        self._ids = [ids.get(piece or "", -1) for piece in subwords.pieces()]
        for number in subwords.byte_values():
            self._ids[number] = -1
        self._scores = [alpha * piece.score for piece in proto.pieces]
        self._symbols = symbols
        self._is_text = np.isin(np.arange(len(symbols)), self._ids)
        self._starts_word = np.array([symbol.startswith(_SPACE) for symbol in symbols])
        self._choices = functools.lru_cache(_CACHED_WORDS)(self._list_choices)

    def __reduce__(self) -> tuple[type, tuple[bytes, Sequence[str], float]]:
        return Resampler, self._arguments

    def sample(self, text: Ragged, rng: np.random.Generator) -> Ragged:
        """Symbols that are not text, such as bytes and `</s>`, stay as they are."""
        bounds = np.concatenate([[0], text.lengths.cumsum()])
        steps = np.arange(bounds[-1])
        tokens = text.tokens[steps + np.repeat(text.starts - bounds[:-1], text.lengths)]
        is_other = ~self._is_text[tokens]
        is_first = self._starts_word[tokens] | is_other | np.roll(is_other, 1)
        is_first[bounds[:-1][text.lengths > 0]] = True
        is_first |= (steps - np.maximum.accumulate(steps * is_first)) % _LONGEST_WORD == 0
        firsts = np.append(np.flatnonzero(is_first), len(tokens))

        plain, words = tokens.tolist(), []
        draws = rng.random(len(firsts) - 1).tolist()
        for (start, stop), draw in zip(itertools.pairwise(firsts.tolist()), draws, strict=True):
            choices, odds = self._choices(tuple(plain[start:stop]))
            words.append(choices[bisect.bisect_left(odds, draw * odds[-1])])
        ends = np.cumsum([0, *map(len, words)])[firsts.searchsorted(bounds)]
        sampled = np.fromiter(itertools.chain.from_iterable(words), np.int64, ends[-1])
        return Ragged(sampled, ends[:-1], np.diff(ends))

    def _list_choices(self, word: _Word) -> tuple[list[_Word], list[float]]:
        """The segmentations that the dictionary can spell, and the running sum of their odds."""
        found = []
        if self._is_text[word[0]]:
            text = "".join(self._symbols[token] for token in word)
            found = self._processor.nbest_encode_as_ids(text, _BEST)
        found = [pieces for pieces in found if pieces and min(self._ids[n] for n in pieces) >= 0]
        if not found:
            return [word], [1.0]
        scores = [math.fsum(self._scores[n] for n in pieces) for pieces in found]
        odds = itertools.accumulate(math.exp(score - scores[0]) for score in scores)
        return [tuple(self._ids[n] for n in pieces) for pieces in found], list(odds)


def within(plain: Ragged, sampled: Ragged, longest: np.ndarray, total: int) -> Ragged:
    """The sampled sentences, but for those that outgrow their place, which stay plain.

    Args:
        longest: the most tokens of each sentence.
        total: the most of all together.
    """
    growth = np.where(sampled.lengths <= longest, sampled.lengths - plain.lengths, total + 1)
    order = np.argsort(growth, kind="stable")
    is_sampled = np.empty(len(order), bool)
    is_sampled[order] = growth[order].cumsum() <= total - plain.lengths.sum()
    is_sampled &= sampled.lengths <= longest
    return Ragged(
        np.concatenate([plain.tokens, sampled.tokens]),
        np.where(is_sampled, len(plain.tokens) + sampled.starts, plain.starts),
        np.where(is_sampled, sampled.lengths, plain.lengths),
    )
