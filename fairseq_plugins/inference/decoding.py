"""Translates a fixed text with a model in training, by the options of fairseq's search."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from fairseq import utils
from fairseq.dataclass.configs import GenerationConfig

from fairseq_plugins.inference.batch_decoder import BatchDecoder
from fairseq_plugins.inference.token_framing import TokenFraming
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.translation.backend import Batch, Direction, Found, Hypothesis, Limits
from fsdp_mt.translation.batches import BATCH_TOKENS, search_with_room, sort_into_batches
from fsdp_mt.translation.line_parts import LineSplitter
from fsdp_mt.translation.search_options import SearchOptions

Best = dict[tuple[int, int], Hypothesis]  # by each part's key

_FIXING_THE_LENGTH = {"max_len_a", "max_len_b"}
# With any other option, the search is left to fairseq's generator.
_OF_OUR_SEARCH = {"beam", "lenpen", "unnormalized", "no_repeat_ngram_size", *_FIXING_THE_LENGTH}


class DecodingJob:
    """Some lines in one direction. Its batches can be decoded in any order or place.

    Args:
        task: the task for that direction.
        search: the fields of fairseq's `GenerationConfig` that differ from their defaults.
    """

    def __init__(
        self, task: FsdpTranslationTask, lines: Sequence[str], model: Any, search: Mapping[str, Any]
    ) -> None:
        self._task, self._search, self._framing = task, search, TokenFraming.of(task)
        tag = next((name for name, token in task.tags.items() if token in task.source_tag), None)
        direction = Direction(Pair(task.args.source_lang, task.args.target_lang), tag)
        positions = model.encoder.max_positions(), model.max_decoder_positions()
        self._limits = Limits.of(*positions, direction, given=len(self._framing.start) - 1)
        self._splitter = LineSplitter(
            task.subwords, list(task.tags), direction, self._limits.source
        )
        self._lines = [self._splitter.split(number, text) for number, text in enumerate(lines)]

    def batches(self, max_tokens: int = BATCH_TOKENS, max_sentences: int = 0) -> Iterator[Batch]:
        """A `max_sentences` of 0 is no limit."""
        parts = (part for line in self._lines for part in line.parts)
        return sort_into_batches(parts, max_tokens, max_sentences)

    def decode(self, batch: Batch, model: Any, device: torch.device) -> Best:
        config, limits = GenerationConfig(**self._search), self._limits
        options = SearchOptions(min_length=max(0, config.min_len - 1))
        once: Any = functools.partial(self._by_fairseq, model, device)
        if self._search.keys() <= _OF_OUR_SEARCH and abs(config.lenpen) <= 20:
            options = SearchOptions(
                config.beam,
                length_penalty=0 if config.unnormalized else config.lenpen,
                no_repeat_ngram=max(0, config.no_repeat_ngram_size),
            )
            decoder = BatchDecoder(self._task, [model], device, InferenceKernels())
            once = functools.partial(decoder.search, options)

        if self._search.keys() & _FIXING_THE_LENGTH or config.match_source_len:
            before, after, _ = self._framing
            width = len(before) + max(len(part.pieces) for part in batch) + len(after)
            longest = int(config.max_len_a * width + config.max_len_b) - limits.given
            found = once(batch, [max(0, min(longest, limits.target))] * len(batch))
        else:
            found = search_with_room(once, batch, options, limits)
        nothing = Hypothesis((), 0.0, 0)  # for a model that has diverged
        return {
            part.key: own[0] if own else nothing for part, own in zip(batch, found, strict=True)
        }

    def lines(self, best: Best) -> list[str]:
        """One translation for each line, once every batch is decoded."""
        join = self._splitter.join
        return [join(line, [best[part.key] for part in line.parts]).text for line in self._lines]

    def warn_of_truncation(self, best: Best) -> None:
        cut_off = [line for line in self._lines if any(best[p.key].is_cut for p in line.parts)]
        self._splitter.warn_of_cuts(cut_off, len(self._lines))

    def _by_fairseq(
        self, model: Any, device: torch.device, batch: Batch, longest: list[int]
    ) -> Found:
        """Its generator has one limit for a whole batch."""
        found: Found = []
        for length, alike in itertools.groupby(longest):
            parts = batch[len(found) : len(found) + len(list(alike))]
            found += self._generate(model, device, parts, length + self._limits.given)
        return found

    def _generate(self, model: Any, device: torch.device, batch: Batch, limit: int) -> Found:
        task = self._task
        source, target = task.source_dictionary, task.target_dictionary
        rows = [torch.tensor([*map(source.index, part.pieces), source.eos()]) for part in batch]
        dataset = task.build_dataset_for_inference(rows, list(map(len, rows)))
        sample = dataset.collater([dataset[index] for index in range(len(rows))])
        sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        config = GenerationConfig(**{**self._search, "max_len_a": 0, "max_len_b": limit})
        generator = task.build_generator([model], config)
        results = task.inference_step(generator, [model], sample)

        found: Found = [[] for _ in batch]
        for index, (best, *_) in zip(sample["id"].tolist(), results, strict=True):
            tokens, hidden = best["tokens"].tolist(), generator.symbols_to_strip_from_output
            pieces = [target[token] for token in tokens if token not in hidden]
            is_cut = len(tokens) > limit and not config.match_source_len
            total = float(best["positional_scores"].sum())
            found[index].append(Hypothesis(pieces, total, len(tokens), is_cut))
        return found
