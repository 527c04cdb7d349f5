"""Builds the batch that fairseq's collaters would, from the numbers of its sentences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fairseq_plugins.data.gathering import Padded, SideReader, runs
from fairseq_plugins.data.unwrapping import NO_TOKEN, BatchFormat, Corpus, UnsupportedDataError
from fsdp_mt.errors import DataError


class BatchAssembler:
    """Makes a batch of its two padded sides. Each list has a value for each corpus.

    Args:
        source_ends: the token that replaces a source's EOS, or NO_TOKEN.
    """

    def __init__(
        self,
        form: BatchFormat,
        id_offsets: Sequence[int],
        source_ends: Sequence[int],
        decoder_starts: Sequence[int],
    ) -> None:
        self._format, self._id_offsets = form, np.array(id_offsets)
        self._source_ends, self._decoder_starts = np.array(source_ends), np.array(decoder_starts)

    def __call__(
        self, corpora: np.ndarray, indices: np.ndarray, source: np.ndarray, target: Padded | None
    ) -> dict[str, Any]:
        lengths = (source != self._format.pad).sum(axis=1, dtype=np.int64)
        self._replace_eos(source, lengths, self._source_ends[corpora])
        inputs = {"src_tokens": source, "src_lengths": lengths}
        batch: dict[str, Any] = {
            "id": torch.from_numpy(indices + self._id_offsets[corpora]),
            "nsentences": len(indices),
            "ntokens": int(lengths.sum()),
            "net_input": None,
            "target": None,
        }
        if target:
            inputs["prev_output_tokens"] = self._shifted(target, self._decoder_starts[corpora])
            batch["ntokens"] = int(np.count_nonzero(target.tokens != self._format.pad))
            batch["target"] = torch.from_numpy(target.tokens)
        return batch | {"net_input": {key: torch.from_numpy(a) for key, a in inputs.items()}}

    def _replace_eos(self, source: np.ndarray, lengths: np.ndarray, ends: np.ndarray) -> None:
        rows = np.flatnonzero(ends != NO_TOKEN)
        last = rows, -1 if self._format.left_pad_source else lengths[rows] - 1
        if (source[last] != self._format.eos).any():
            raise DataError(
                "A source doesn't end in EOS, which --lang-tok-replacing-bos-eos must replace. "
                "Binarize the data with an EOS after each sentence."
            )
        source[last] = ends[rows]

    def _shifted(self, target: Padded, first_tokens: np.ndarray) -> np.ndarray:
        shifted = np.where(target.mask(), np.roll(target.tokens, 1), self._format.pad)
        shifted[np.arange(len(shifted)), target.starts] = first_tokens
        return shifted


class BatchCollater:
    """With `shared`, the first corpus's collater serves all of them, its language ids included."""

    def __init__(self, corpora: Sequence[Corpus], shared: bool) -> None:
        self._format = form = corpora[0].format
        if any(corpus.format != form for corpus in corpora):
            raise UnsupportedDataError("corpora whose batches differ in their padding or keys")
        self._shared = shared
        self._source = SideReader([c.source for c in corpora], form.pad, form.left_pad_source)
        self._target = None
        if form.has_target:
            self._target = SideReader([c.target for c in corpora], form.pad, form.left_pad_target)
        collaters = [corpora[0]] * len(corpora) if shared else corpora
        self._assemble = BatchAssembler(
            form,
            id_offsets=[corpus.id_offset for corpus in corpora],
            source_ends=[corpus.source_end for corpus in collaters],
            decoder_starts=[corpus.decoder_start for corpus in collaters],
        )
        self._source_ids = np.array([[corpus.source_id] for corpus in collaters])
        self._target_ids = np.array([[corpus.target_id] for corpus in collaters])

    def __call__(self, corpora: np.ndarray, indices: np.ndarray) -> dict[str, Any]:
        """The batch of sentence `indices[i]` of corpus `corpora[i]`, for each i."""
        source = self._source.gather(corpora, indices).tokens
        lengths = (source != self._format.pad).sum(axis=1, dtype=np.int64)
        order = _longest_first(lengths) if self._shared else _order_by_corpus(lengths, corpora)
        corpora, indices = corpora[order], indices[order]
        target = self._target.gather(corpora, indices) if self._target else None
        batch = self._assemble(corpora, indices, source[order], target)
        if self._format.has_source_id:
            batch["net_input"]["src_lang_id"] = torch.from_numpy(self._source_ids[corpora])
        if self._format.has_target_id:
            batch["tgt_lang_id"] = torch.from_numpy(self._target_ids[corpora])
        return batch


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    # This sort isn't stable on all CPUs, so only the same call puts ties in fairseq's order.
    return torch.from_numpy(lengths).sort(descending=True)[1].numpy()


def _order_by_corpus(lengths: np.ndarray, corpora: np.ndarray) -> np.ndarray:
    """Without a shared collater, fairseq sorts each corpus's rows, and then all of them again."""
    order = np.argsort(corpora, kind="stable")
    for rows in runs(corpora[order]):
        if rows.stop - rows.start > 1:
            own = order[rows]
            order[rows] = own[_longest_first(lengths[own])]
    return order[_longest_first(lengths[order])]
