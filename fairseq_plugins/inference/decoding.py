"""From raw lines to batches, through beam search, and back to raw lines."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from fairseq import utils
from fairseq.dataclass.configs import GenerationConfig

from fairseq_plugins.tasks.translation import FsdpTranslationTask

logger = logging.getLogger(__name__)

BATCH_TOKENS = 3200  # of the source
_LENGTH_STEP = 32
_FIRST_GROWTH = 3  # from source to translation, in tokens, for the first search
_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f\u061f\u0964")  # also CJK, Arabic and Devanagari
_WORD_START = "\u2581"


class Translation(list[int]):
    """The tokens of one part's translation."""

    is_truncated = False  # a length limit ended it, and not the model


Found = dict[int, Translation]  # by part


class Batch(NamedTuple):
    longest: int  # a bound on the lengths, which for a line is the same in any company
    parts: list[int]


class DecodingJob:
    """Some lines to translate in one direction. Its batches can be decoded in any order or place.

    A part is a line, or a stretch of one that is too long for the model. An empty line has none.

    Args:
        task: the task for that direction.
        search: the fields of fairseq's `GenerationConfig` that differ from their defaults.
    """

    def __init__(
        self, task: FsdpTranslationTask, lines: Sequence[str], model: Any, search: Mapping[str, Any]
    ) -> None:
        self._task = task
        self._search = search
        self._lines = lines
        limit = model.encoder.max_positions() - 2 - len(task.source_tag)  # a language token, EOS
        self._parts = list(self._encode(lines, limit))
        self._dataset = task.build_dataset_for_inference(
            [tokens for _, tokens in self._parts], [len(tokens) for _, tokens in self._parts]
        )

    def batches(self, max_tokens: int = BATCH_TOKENS, max_sentences: int = 0) -> Iterator[Batch]:
        """Batches of parts of like length. A `max_sentences` of 0 is no limit."""
        lengths = [len(tokens) for _, tokens in self._parts]

        def bound(index: int) -> int:
            return math.ceil(lengths[index] / _LENGTH_STEP) * _LENGTH_STEP

        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for longest, group in itertools.groupby(order, bound):
            size = min(max(1, max_tokens // longest), max_sentences or len(lengths))
            while parts := list(itertools.islice(group, size)):
                yield Batch(longest, parts)

    def decode(self, batch: Batch, model: Any, device: torch.device) -> Found:
        """Unless the search sets a length, a truncated part is decoded again with twice the room.

        The first limit is low because a search goes on until all its beams have ended.
        """
        if self._search.keys() & {"max_len_a", "max_len_b"} or self._search.get("match_source_len"):
            return self._generate(batch.parts, self._search, model, device)
        limit = _FIRST_GROWTH * batch.longest + self._search.get("min_len", 1) - 1
        found: Found = {}
        parts, size = batch.parts, len(batch.parts)
        while parts:
            search = {**self._search, "max_len_b": limit}
            for start in range(0, len(parts), size):
                found |= self._generate(parts[start : start + size], search, model, device)
            if limit >= model.max_decoder_positions() - 1:
                break
            parts = [part for part in parts if found[part].is_truncated and not _loops(found[part])]
            limit, size = 2 * limit, max(1, size // 2)  # so that the caches take no more memory
        return found

    def warn_of_truncation(self, found: Found) -> None:
        """One warning for all the lines whose translation a length limit has ended."""
        numbers = {self._parts[part][0] for part, tokens in found.items() if tokens.is_truncated}
        if numbers:
            logger.warning(
                "A length limit cut off %d of %d translations into %s. The first is that of %r.",
                len(numbers),
                len(self._lines),
                self._task.args.target_lang,
                self._lines[min(numbers)][:60],
            )

    def lines(self, found: Found) -> list[str]:
        """One translation for each line, once every batch is decoded."""
        dictionary, subwords = self._task.target_dictionary, self._task.subwords
        outputs: list[list[str]] = [[] for _ in self._lines]
        for index, (line_number, _) in enumerate(self._parts):
            outputs[line_number] += [dictionary[token] for token in found[index]]
        return [subwords.decode(pieces) if subwords else " ".join(pieces) for pieces in outputs]

    def _generate(
        self, parts: Sequence[int], search: Mapping[str, Any], model: Any, device: torch.device
    ) -> Found:
        generator = self._task.build_generator([model], GenerationConfig(**search))
        sample = self._dataset.collater([self._dataset[index] for index in parts])
        sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        results = self._task.inference_step(generator, [model], sample)

        # The generator doesn't say where it forced EOS. It does so after this many tokens.
        width = sample["net_input"]["src_tokens"].size(1)
        limit = min(int(generator.max_len_a * width + generator.max_len_b), generator.max_len - 1)
        hidden = generator.symbols_to_strip_from_output
        found: Found = {}
        for index, hypotheses in zip(sample["id"].tolist(), results, strict=True):
            tokens = hypotheses[0]["tokens"].tolist()
            found[index] = Translation(token for token in tokens if token not in hidden)
            found[index].is_truncated = len(tokens) > limit and not generator.match_source_len
        return found

    def _encode(self, lines: Sequence[str], limit: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Each part's line number and tokens."""
        dictionary, subwords = self._task.source_dictionary, self._task.subwords
        split = subwords.encode(lines) if subwords else [line.split() for line in lines]
        # Without a subword model, a word may be spelt like a tag.
        unknown = dict.fromkeys(self._task.tags.values(), dictionary.unk())
        for number, pieces in enumerate(split):
            if len(pieces) > limit:
                logger.warning(
                    "%r... has %d tokens, and the model takes %d. It is translated in parts.",
                    *(lines[number][:30], len(pieces), limit),
                )
            for part in cut(pieces, limit):
                tokens = (unknown.get(token, token) for token in map(dictionary.index, part))
                yield number, torch.tensor([*tokens, dictionary.eos()])


def _loops(tokens: Sequence[int]) -> bool:
    """Whether the whole second half repeats earlier tokens. More room would not end such text."""
    half = len(tokens) // 2
    return any(tokens[half:] == tokens[half - period : -period] for period in range(1, half + 1))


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
