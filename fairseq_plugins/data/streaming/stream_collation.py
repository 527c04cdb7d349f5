"""Reads the sentences that the stream has planned, and makes fairseq's batch of them."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fairseq_plugins.data.collation import BatchAssembler
from fairseq_plugins.data.gathering import affix_table, padded
from fairseq_plugins.data.unwrapping import BatchFormat
from fsdp_mt.stream.cutting import BatchLimits
from fsdp_mt.stream.draws import Sentences
from fsdp_mt.stream.resampling import Resampler, within
from fsdp_mt.stream.sentence_files import Ragged, SentenceReader
from fsdp_mt.stream.stream_sources import Source

_STRETCH_SAMPLE = 512  # sentences


class Marks(NamedTuple):
    """The tokens that a source's sentences get beside their text."""

    source_prefix: tuple[int, ...]
    source_suffix: tuple[int, ...]
    source_end: int  # the token that then replaces the last one, or NO_TOKEN
    target_prefix: tuple[int, ...]
    decoder_start: int


class StreamCollater:
    """Args:
    id_offsets: a number for each source, which a batch's `id` adds to the line.
    resamplers: none, one for both sides, or one for each.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        marks: Sequence[Marks],
        id_offsets: Sequence[int],
        form: BatchFormat,
        resamplers: Sequence[Resampler] = (),
    ) -> None:
        self.sources, self._format = sources, form
        self._resamplers = [*resamplers[:1], *resamplers[-1:]]
        prefixes, suffixes, ends, target_prefixes, starts = zip(*marks, strict=True)
        # (2, sources)
        self.added = np.array(
            [[len(m.source_prefix + m.source_suffix), len(m.target_prefix)] for m in marks]
        ).T
        self._readers = [SentenceReader([s.sides[side] for s in sources]) for side in range(2)]
        self._affixes = [
            (affix_table(prefixes), affix_table(suffixes)),
            (affix_table(target_prefixes), affix_table([()] * len(marks))),
        ]
        self._assemble = BatchAssembler(form, id_offsets, ends, starts)

    def __call__(
        self, sentences: Sentences, limits: BatchLimits | None = None, seed: Sequence[int] = ()
    ) -> dict[str, Any]:
        """Subwords are sampled only with `limits`, within which the batch then stays."""
        texts = self._read(sentences)
        added = self.added[:, sentences.sources]
        if self._resamplers and limits:
            rng = np.random.default_rng(seed)
            longest = (limits.longest_source, limits.longest_target)
            width = sys.maxsize if limits.rows else limits.tokens // sentences.number
            texts = [
                within(
                    text,
                    self._resamplers[side].sample(text, rng),
                    min(longest[side], width) - added[side],
                    limits.tokens - added[side].sum(),
                )
                for side, text in enumerate(texts)
            ]
        # Longest first, as fairseq's recurrent models need.
        order = np.argsort(-(texts[0].lengths + added[0]), kind="stable")
        sources, form = sentences.sources[order], self._format
        source, target = (
            padded(
                Ragged(text.tokens, text.starts[order], text.lengths[order]),
                *(prefixes[sources], suffixes[sources], form.pad, left_pad),
            )
            for text, (prefixes, suffixes), left_pad in zip(
                texts, self._affixes, (form.left_pad_source, form.left_pad_target), strict=True
            )
        )
        return self._assemble(sources, sentences.lines[order], source.tokens, target)

    def stretch(self, sentences: Sentences, in_rows: bool) -> float:
        """The room that sampling needs: for all sentences together in rows, and else for most."""
        if not self._resamplers:
            return 1.0
        sentences, rng = sentences.at(slice(_STRETCH_SAMPLE)), np.random.default_rng(0)
        texts, added = self._read(sentences), self.added[:, sentences.sources]
        plain = np.array([text.lengths for text in texts]) + added
        sides = zip(self._resamplers, texts, strict=True)
        sampled = np.array([each.sample(text, rng).lengths for each, text in sides]) + added
        if in_rows:
            return max(1.0, float(sampled.sum(axis=1).max() / plain.sum(axis=1).max()))
        return max(1.0, float(np.quantile(sampled.max(axis=0) / plain.max(axis=0), 0.9)))

    def _read(self, sentences: Sentences) -> list[Ragged]:
        sources, lines = sentences.sources, sentences.lines
        sides = (sentences.source_lengths, sentences.target_lengths)
        return [
            reader.read(sources, lines, lengths - added[sources])
            for reader, lengths, added in zip(self._readers, sides, self.added, strict=True)
        ]
