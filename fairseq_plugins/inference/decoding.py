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
_MOST_GROWTH = 3  # from source to translation, in tokens
_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f\u061f\u0964")  # also CJK, Arabic and Devanagari
_WORD_START = "\u2581"

Found = dict[int, list[int]]  # the tokens of each part's translation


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
        self._line_count = len(lines)
        limit = model.encoder.max_positions() - 2  # for the language token and EOS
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
        search = dict(self._search)
        if not search.keys() & {"max_len_a", "max_len_b"}:
            search["max_len_b"] = _MOST_GROWTH * batch.longest + search.get("min_len", 1) - 1
        generator = self._task.build_generator([model], GenerationConfig(**search))
        sample = self._dataset.collater([self._dataset[index] for index in batch.parts])
        sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        found = self._task.inference_step(generator, [model], sample)
        hidden = generator.symbols_to_strip_from_output
        return {
            index: [token for token in hypotheses[0]["tokens"].tolist() if token not in hidden]
            for index, hypotheses in zip(sample["id"].tolist(), found, strict=True)
        }

    def lines(self, found: Found) -> list[str]:
        """One translation for each line, once every batch is decoded."""
        dictionary, subwords = self._task.target_dictionary, self._task.subwords
        outputs: list[list[str]] = [[] for _ in range(self._line_count)]
        for index, (line_number, _) in enumerate(self._parts):
            outputs[line_number] += [dictionary[token] for token in found[index]]
        return [subwords.decode(pieces) if subwords else " ".join(pieces) for pieces in outputs]

    def _encode(self, lines: Sequence[str], limit: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Each part's line number and tokens."""
        dictionary, subwords = self._task.source_dictionary, self._task.subwords
        split = subwords.encode(lines) if subwords else [line.split() for line in lines]
        for number, pieces in enumerate(split):
            if len(pieces) > limit:
                logger.warning(
                    "%r... has %d tokens, and the model takes %d. It is translated in parts.",
                    *(lines[number][:30], len(pieces), limit),
                )
            for part in cut(pieces, limit):
                yield number, torch.tensor([*map(dictionary.index, part), dictionary.eos()])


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
