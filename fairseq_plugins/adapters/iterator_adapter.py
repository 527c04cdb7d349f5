"""Reaches into fairseq's `EpochBatchIterator`, to resume an epoch with other batches."""

import copy
from collections.abc import Sequence
from typing import Any

from fairseq.data.iterators import EpochBatchIterator

Batches = Sequence[Sequence[int]]


def is_plain(iterator: Any) -> bool:
    """Whether it makes its epochs as `EpochBatchIterator` does."""
    making = getattr(type(iterator), "_get_iterator_for_epoch", None)
    return making is EpochBatchIterator._get_iterator_for_epoch


def serve(iterator: EpochBatchIterator, batches: Batches, shuffle: bool, count: int) -> None:
    """Make these the rest of the present epoch, counted from `count`. Later epochs are as usual."""
    epoch, usual = iterator.epoch, iterator.ordered_batches
    iterator.ordered_batches = lambda e, *args: batches if e == epoch else usual(e, *args)
    counter = iterator._next_epoch_itr = iterator._get_iterator_for_epoch(epoch, shuffle)
    counter.n += count
    counter.total += count


def shuffled(
    iterator: EpochBatchIterator, batches: Batches, shuffle: bool, rank: int, ranks: int
) -> Batches:
    """What the iterator would give that rank in this epoch, if it had these batches."""
    other = copy.copy(iterator)
    other._frozen_batches, other._supports_prefetch = batches, False
    other.shard_id, other.num_shards = rank, ranks
    return other.ordered_batches(iterator.epoch, False, shuffle)


def prefetch(iterator: EpochBatchIterator, batches: Batches) -> None:
    """Have the dataset load these batches ahead, if it is of a kind that does."""
    if iterator._supports_prefetch:
        iterator.dataset.prefetch([index for batch in batches for index in batch])


def end_workers(iterator: Any) -> None:
    """The garbage collector would wait 5 s for each of its data workers."""
    if isinstance(iterator, EpochBatchIterator):
        if iterator.dataloader is not None:
            iterator.dataloader._iterator = None
        iterator._cur_epoch_itr = None
