"""A run's position in its epoch, as the set of samples that it has seen.

fairseq counts each rank's batches, which means something else for any other rank count or batch
size. Here a resumed run goes on through the same batches if they fit that set. If not, it starts a
new *leg* of the epoch, with batches of the samples that are left.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq import utils
from fairseq.data.iterators import ShardedIterator
from fairseq.data.multilingual.sampled_multi_epoch_dataset import SampledMultiEpochDataset

from fairseq_plugins.adapters.iterator_adapter import Batches, is_plain, prefetch, serve, shuffled
from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.data.fingerprint import fingerprint
from fairseq_plugins.data.streaming.stream_iterator import STATE, StreamIterator
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.distributed import collectives

logger = logging.getLogger(__name__)

_LEG = "_leg"  # under which an iterator keeps its present leg
_BATCH_OPTIONS = ("max_tokens", "batch_size", "required_batch_size_multiple")


class _Leg(NamedTuple):
    epoch: int
    before: torch.Tensor | None  # a bit for each sample: whether an earlier leg has had it
    batches: Batches  # this rank's
    offset: int  # the number of them that are done, less the iterator's own count


def position_of(iterator: Any, trainer: Trainer) -> dict[str, Any]:
    """fairseq's state of the iterator, with the samples added. All ranks must call it."""
    state = iterator.state_dict()
    if is_plain(iterator) and state["iterations_in_epoch"]:
        leg = vars(iterator).get(_LEG)
        if leg is None or leg.epoch != iterator.epoch:
            leg = _Leg(iterator.epoch, None, iterator.batch_sampler.batches, 0)
        done = iterator.iterations_in_epoch + leg.offset
        state["samples"] = {
            "count": len(iterator.dataset),
            "fingerprint": fingerprint(iterator.dataset),
            "seen": _seen(leg.batches[:done], leg.before, iterator, trainer),
            "before_leg": leg.before,
            "batches_in_leg": done,
        }
    return state


def iterator_at(checkpoint: Checkpoint, trainer: Trainer, **options: Any) -> Any:
    """The training iterator at a checkpoint's position. All ranks must call it."""
    position = checkpoint.position
    epoch, shuffle = max(position["epoch"], 1), position.get("shuffle", True)
    iterator = trainer.get_train_iterator(epoch, load_dataset=True, **options)
    if isinstance(iterator, StreamIterator) != (STATE in position):
        if STATE in position or position.get("iterations_in_epoch"):
            logger.warning(
                "The checkpoint is of the other loader, so epoch %d starts again.", epoch
            )
        position = {"epoch": epoch, "iterations_in_epoch": 0}
    if isinstance(iterator, StreamIterator):
        if STATE in position:
            updates = trainer.get_num_updates()
            is_reset = updates != (checkpoint.num_updates or 0)  # as by --reset-optimizer
            iterator.load_state_dict(position, updates if is_reset else None)
        return iterator
    if _rewind_virtual_epochs(getattr(iterator, "dataset", None), epoch):
        iterator = trainer.get_train_iterator(epoch, load_dataset=False, **options)
    if not (is_plain(iterator) and position.get("iterations_in_epoch")):
        iterator.load_state_dict(position | {"epoch": epoch})
        return iterator

    samples = position.get("samples") or _samples_from_count(checkpoint, iterator, trainer)
    if samples["count"] != len(iterator.dataset):
        logger.warning(
            "Epoch %d had %d samples and now has %d, so it starts again.",
            *(epoch, samples["count"], len(iterator.dataset)),
        )
        return iterator
    if samples.get("fingerprint") not in (None, fingerprint(iterator.dataset)):
        logger.warning("The data of epoch %d has changed, so the epoch starts again.", epoch)
        return iterator
    before, done = samples["before_leg"], samples["batches_in_leg"]
    batches = _own_batches(iterator, shuffle, before, trainer)
    if not torch.equal(_seen(batches[:done], before, iterator, trainer), samples["seen"]):
        logger.info("The batches have changed. Epoch %d goes on with its unseen samples.", epoch)
        before, done = samples["seen"], 0
        batches = _own_batches(iterator, shuffle, before, trainer)
    data = trainer.settings.data
    frequency = data.update_freq[min(epoch, len(data.update_freq)) - 1]
    if len(batches) - done < (frequency if data.skip_remainder_batch else 1):
        has_shards = trainer.task.has_sharded_data("train")
        return trainer.get_train_iterator(epoch + 1, load_dataset=has_shards, **options)

    # The loop's counter is only for show, but it must start at a whole number of updates.
    shown = max(0, len(iterator) - len(batches) + done)
    shown -= shown % frequency
    serve(iterator, batches[done:], shuffle, shown)
    vars(iterator)[_LEG] = _Leg(epoch, before, batches, done - shown)
    return iterator


def _own_batches(
    iterator: Any, shuffle: bool, before: torch.Tensor | None, trainer: Trainer
) -> Batches:
    """This rank's batches in the leg that follows the samples `before`."""
    if before is None:
        are_fixed = trainer.settings.data.fix_batches_to_gpus
        return iterator.ordered_batches(iterator.epoch, are_fixed, shuffle)
    is_left = np.unpackbits(before.numpy()) == 0
    batches = iterator.frozen_batches
    if any(is_left[batch].any() != is_left[batch].all() for batch in batches):
        samples = np.concatenate(batches)
        batches = _rebatch(
            samples[is_left[samples]], iterator, dataclasses.asdict(trainer.settings.data)
        )
    left = [b for b in shuffled(iterator, batches, shuffle, 0, 1) if is_left[b[0]]]
    own = list(ShardedIterator(left, iterator.num_shards, iterator.shard_id, fill_value=[]))
    prefetch(iterator, own)
    return own


def _samples_from_count(checkpoint: Checkpoint, iterator: Any, trainer: Trainer) -> Any:
    """For a checkpoint that has only fairseq's count: make its run's batches again."""
    position, then = checkpoint.position, checkpoint.options("dataset")
    done, shuffle = position["iterations_in_epoch"], position.get("shuffle", True)
    now, batches = dataclasses.asdict(trainer.settings.data), iterator.frozen_batches
    if any(then.get(key, now[key]) != now[key] for key in _BATCH_OPTIONS):
        then = now | then
        longest = utils.resolve_max_positions(trainer.task.max_positions(), then["max_tokens"])
        samples, _ = iterator.dataset.filter_indices_by_size(np.concatenate(batches), longest)
        batches = _rebatch(samples, iterator, then)
    ranks = checkpoint.options("distributed_training")["distributed_world_size"]
    taken = [
        batch
        for rank in range(iterator.shard_id, ranks, iterator.num_shards)
        for batch in shuffled(iterator, batches, shuffle, rank, ranks)[:done]
    ]
    seen = _seen(taken, None, iterator, trainer)
    return {
        "count": len(iterator.dataset),
        "seen": seen,
        "before_leg": None,
        "batches_in_leg": done,
    }


def _rebatch(samples: np.ndarray, iterator: Any, options: Mapping[str, Any]) -> Batches:
    return iterator.dataset.batch_by_size(samples, *(options[key] for key in _BATCH_OPTIONS))


def _seen(
    batches: Batches, before: torch.Tensor | None, iterator: Any, trainer: Trainer
) -> torch.Tensor:
    """A bit for each sample: whether it is in `before`, or in any rank's `batches`."""
    marks = np.zeros(len(iterator.dataset), dtype=bool)
    for batch in batches:
        marks[np.asarray(batch, dtype=np.int64)] = True
    bits = torch.from_numpy(np.packbits(marks)).to(trainer.device)
    bits = collectives.all_reduce(bits, trainer.group).cpu()  # no two ranks set the same bit
    return bits if before is None else bits | before


def _rewind_virtual_epochs(dataset: Any, epoch: int) -> bool:
    """fairseq draws a pass of virtual epochs in its first one, but on resume in this one."""
    if not isinstance(dataset, SampledMultiEpochDataset):
        return False
    first = epoch - (epoch - 1) % dataset.num_virtual_epochs
    shard = dataset.shard_epoch, dataset.load_next_shard
    dataset.set_epoch(first)
    dataset.shard_epoch, dataset.load_next_shard = shard
    dataset.set_epoch(epoch)
    return first != epoch
