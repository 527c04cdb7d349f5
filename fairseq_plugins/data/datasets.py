"""fairseq's joint datasets, with a way for the DataLoader to take a whole batch from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from fairseq import data as stock

from fairseq_plugins.adapters.dataset_adapter import indices_in_pass, sampled_sentences
from fairseq_plugins.data.collation import BatchCollater
from fairseq_plugins.data.unwrapping import UnsupportedDataError, unknown, unwrap_corpus


class _LazySamples(Sequence[Any]):
    """Samples that are fetched one by one only if another collater than ours asks for them."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazySamples(self.dataset, self.indices[index])
        return self.dataset[self.indices[index]]


class _Vectorized(stock.FairseqDataset):
    batch_collater: BatchCollater | None = None

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        return _LazySamples(self, indices)

    def collater(self, samples: Sequence[Any], **options: Any) -> Any:
        if options or not samples or not self.batch_collater:
            return super().collater(list(samples), **options)
        if isinstance(samples, _LazySamples) and samples.dataset is self:
            return self.batch_collater(*self._locate(np.asarray(samples.indices, dtype=np.int64)))
        return super().collater(samples)

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's corpus, and its index there."""
        raise NotImplementedError


# These keep fairseq's names, because it seeds its sampling with a hash of the class's name.


class ConcatDataset(_Vectorized, stock.ConcatDataset):
    corpus_starts: np.ndarray
    corpus_sizes: np.ndarray

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corpora = np.searchsorted(self.corpus_starts, indices, side="right") - 1
        return corpora, (indices - self.corpus_starts[corpora]) % self.corpus_sizes[corpora]


class SampledMultiDataset(_Vectorized, stock.SampledMultiDataset):
    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corpora = np.searchsorted(self.cumulated_sizes, indices, side="right")
        return corpora, sampled_sentences(self, indices)


class SampledMultiEpochDataset(SampledMultiDataset, stock.SampledMultiEpochDataset):
    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super()._locate(indices_in_pass(self, indices))


_SUBCLASSES = {
    stock.ConcatDataset: ConcatDataset,
    stock.SampledMultiDataset: SampledMultiDataset,
    stock.SampledMultiEpochDataset: SampledMultiEpochDataset,
}


def is_vectorized(dataset: Any) -> bool:
    return isinstance(dataset, _Vectorized) and dataset.batch_collater is not None


def vectorize(dataset: Any) -> None:
    """Have a joint dataset collate whole batches of its corpora, as they are wrapped now.

    If this raises UnsupportedDataError, the dataset collates as fairseq does.
    """
    subclass = _SUBCLASSES.get(type(dataset), type(dataset))
    if subclass not in _SUBCLASSES.values():
        raise unknown(dataset)
    dataset.batch_collater = None
    if getattr(dataset, "collate_format", None) == "ordered_dict":
        raise UnsupportedDataError("a batch for each corpus")
    corpora = [unwrap_corpus(corpus) for corpus in dataset.datasets]
    dataset.batch_collater = BatchCollater(corpora, getattr(dataset, "shared_collater", True))
    if subclass is ConcatDataset:
        dataset.corpus_starts = np.array([0, *dataset.cumulative_sizes])
        dataset.corpus_sizes = np.array(dataset.real_sizes)
    # fairseq's manager names its classes in place, and building a second one would sample again.
    dataset.__class__ = subclass
