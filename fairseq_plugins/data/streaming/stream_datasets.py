"""What a task holds of a split when its loader is the stream. No file stays open."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from fairseq.data import FairseqDataset, data_utils

from fairseq_plugins.data.streaming.stream_collation import StreamCollater
from fsdp_mt.stream.draws import Sentences
from fsdp_mt.stream.sentence_files import read_lengths
from fsdp_mt.stream.shares import Schedule


@dataclass(eq=False)
class TrainingStream(FairseqDataset):
    """It has no index of its pairs, so only a `StreamIterator` can go through it."""

    collate: StreamCollater
    schedule: Schedule
    epoch_size: int | None  # in pairs

    def __len__(self) -> int:
        return self.epoch_size or self._pairs

    @functools.cached_property
    def _pairs(self) -> int:
        sizes = np.array([source.size for source in self.collate.sources])
        return int(sizes[self.schedule.is_read].sum())


class ValidationSet(FairseqDataset):
    """All its sources' pairs, for fairseq's iterator. A sample is only its number."""

    def __init__(self, collate: StreamCollater) -> None:
        super().__init__()
        self.collate = collate

    @functools.cached_property
    def _sentences(self) -> Sentences:
        sources, everything = self.collate.sources, slice(None)
        numbers = np.repeat(np.arange(len(sources)), [source.size for source in sources])
        lines = np.concatenate([np.arange(source.size) for source in sources])
        lengths = (
            np.concatenate([read_lengths(each.sides[side], everything) for each in sources])
            + self.collate.added[side, numbers]
            for side in range(2)
        )
        return Sentences(numbers, lines, lines, *lengths)

    def __len__(self) -> int:
        return sum(source.size for source in self.collate.sources)

    def __getitem__(self, index: int) -> int:
        return index

    def collater(self, samples: Sequence[int]) -> dict[str, Any]:
        return self.collate(self._sentences.at(np.array(samples))) if len(samples) else {}

    def size(self, index: int) -> tuple[int, int]:
        return self._sentences.source_lengths[index], self._sentences.target_lengths[index]

    def num_tokens(self, index: int) -> int:
        return max(self.size(index))

    def num_tokens_vec(self, indices: Any) -> np.ndarray:
        return np.maximum(*self.size(indices))

    def ordered_indices(self) -> np.ndarray:
        return np.argsort(self.num_tokens_vec(slice(None)), kind="stable")

    def filter_indices_by_size(self, indices: np.ndarray, max_sizes: Any) -> Any:
        sides = self._sentences.source_lengths, self._sentences.target_lengths
        return data_utils.filter_paired_dataset_indices_by_size(*sides, indices, max_sizes)
