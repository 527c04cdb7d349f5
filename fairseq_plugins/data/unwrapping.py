"""Describes what fairseq's nested datasets do to a corpus, as plain values.

Types are compared exactly, since a subclass may do anything to its sentences.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import (
    AppendTokenDataset,
    ConcatDataset,
    LanguagePairDataset,
    MMapIndexedDataset,
    PrependTokenDataset,
    StripTokenDataset,
    TransformEosLangPairDataset,
    TruncateDataset,
)

from fairseq_plugins.data.tagged import TaggedDataset

NO_TOKEN = -1

# Options of LanguagePairDataset that the multilingual task leaves at these values.
_USUAL = {
    "input_feeding": True,
    "remove_eos_from_source": False,
    "append_eos_to_target": False,
    "append_bos": False,
    "pad_to_multiple": 1,
}


class UnsupportedDataError(Exception):
    """The data needs fairseq's own collation. The message says what about it does."""


class Shard(NamedTuple):
    """A binarized file, and the edits to each of its sentences in the order that they apply."""

    file: MMapIndexedDataset
    samples: int  # a multiple of the file's sentences, if it is upsampled
    strip: int = NO_TOKEN
    limit: int = sys.maxsize
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()


class BatchFormat(NamedTuple):
    """What corpora must agree on to share a batch."""

    pad: int
    eos: int
    left_pad_source: bool
    left_pad_target: bool
    has_target: bool
    has_source_id: bool
    has_target_id: bool


class Corpus(NamedTuple):
    source: list[Shard]
    target: list[Shard]
    format: BatchFormat
    id_offset: int
    source_end: int  # the token that replaces a source's EOS, or NO_TOKEN
    decoder_start: int
    source_id: int | None
    target_id: int | None


def unwrap_corpus(dataset: Any) -> Corpus:
    if "collater" in vars(dataset):
        raise UnsupportedDataError("a collater of its own")
    if type(dataset) is LanguagePairDataset:
        return _unwrap_pair(dataset)
    if type(dataset) is TaggedDataset:
        corpus = unwrap_corpus(dataset.dataset)
        return corpus._replace(id_offset=corpus.id_offset + dataset.id_offset)
    if type(dataset) is TransformEosLangPairDataset:
        return _with_replaced_ends(unwrap_corpus(dataset.dataset), dataset)
    raise unknown(dataset)


def unknown(dataset: Any) -> UnsupportedDataError:
    return UnsupportedDataError(f"a dataset of type {type(dataset).__name__}")


def _unwrap_pair(pair: Any) -> Corpus:
    if pair.align_dataset is not None or pair.constraints is not None:
        raise UnsupportedDataError("alignments or constraints")
    for name, usual in _USUAL.items():
        if getattr(pair, name) != usual:
            raise UnsupportedDataError(f"{name}={getattr(pair, name)}")
    return Corpus(
        source=_unwrap_side(pair.src),
        target=[] if pair.tgt is None else _unwrap_side(pair.tgt),
        format=BatchFormat(
            pad=pair.src_dict.pad(),
            eos=pair.eos,
            left_pad_source=bool(pair.left_pad_source),
            left_pad_target=bool(pair.left_pad_target),
            has_target=pair.tgt is not None,
            has_source_id=pair.src_lang_id is not None,
            has_target_id=pair.tgt_lang_id is not None,
        ),
        id_offset=0,
        source_end=NO_TOKEN,
        decoder_start=pair.eos,
        source_id=pair.src_lang_id,
        target_id=pair.tgt_lang_id,
    )


def _with_replaced_ends(corpus: Corpus, transform: Any) -> Corpus:
    """fairseq raises for each case that is refused here, so it is left to say why."""
    if transform.new_src_eos is not None:
        if transform.src_eos != corpus.format.eos or corpus.source_end != NO_TOKEN:
            raise UnsupportedDataError("a replaced source token other than EOS")
        corpus = corpus._replace(source_end=transform.new_src_eos)
    if transform.new_tgt_bos is not None:
        if transform.tgt_bos != corpus.decoder_start or corpus.format.left_pad_target:
            raise UnsupportedDataError("a replaced first token that may not be the decoder's start")
        corpus = corpus._replace(decoder_start=transform.new_tgt_bos)
    return corpus


def _unwrap_side(dataset: Any) -> list[Shard]:
    if type(dataset) is MMapIndexedDataset:
        return [Shard(dataset, len(dataset))]
    if type(dataset) is ConcatDataset:
        counts = np.diff(dataset.cumulative_sizes, prepend=0).tolist()
        return [_repeated(*part) for part in zip(dataset.datasets, counts, strict=True)]
    if type(dataset) in (PrependTokenDataset, AppendTokenDataset):
        return [_extended(shard, dataset) for shard in _unwrap_side(dataset.dataset)]
    if type(dataset) in (StripTokenDataset, TruncateDataset):
        return [_shortened(shard, dataset) for shard in _unwrap_side(dataset.dataset)]
    raise unknown(dataset)


def _repeated(dataset: Any, samples: int) -> Shard:
    shard, *others = _unwrap_side(dataset)
    if others or shard.samples != len(shard.file):
        raise UnsupportedDataError("shards within shards")
    return shard._replace(samples=samples)


def _extended(shard: Shard, wrapper: Any) -> Shard:
    if wrapper.token is None:
        return shard
    if type(wrapper) is PrependTokenDataset:
        return shard._replace(prefix=(wrapper.token, *shard.prefix))
    return shard._replace(suffix=(*shard.suffix, wrapper.token))


def _shortened(shard: Shard, wrapper: Any) -> Shard:
    if not (shard.prefix or shard.suffix):
        if type(wrapper) is TruncateDataset and wrapper.truncation_length >= 0:
            return shard._replace(limit=min(shard.limit, wrapper.truncation_length))
        if type(wrapper) is StripTokenDataset and shard == Shard(shard.file, shard.samples):
            return shard._replace(strip=wrapper.id_to_strip)
    raise UnsupportedDataError(f"a {type(wrapper).__name__} that can't be applied to the file")
