"""The arrays inside fairseq's datasets."""

import numpy as np
from fairseq.data import MMapIndexedDataset, SampledMultiDataset, SampledMultiEpochDataset


def mapped_arrays(dataset: MMapIndexedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Views of its files: each sentence's offset in bytes, and all tokens."""
    return dataset._index._pointers, np.frombuffer(dataset._bin_buffer, dataset._index.dtype)


def sampled_sentences(dataset: SampledMultiDataset, indices: np.ndarray) -> np.ndarray:
    """The line that each of these samples has in its corpus."""
    return dataset._cur_indices[indices]


def indices_in_pass(dataset: SampledMultiEpochDataset, indices: np.ndarray) -> np.ndarray:
    """Turns indices in a virtual epoch into indices in the pass that it is a part of."""
    return dataset._map_epoch_index_to_global(indices)
