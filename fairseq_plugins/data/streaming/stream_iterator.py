"""Serves the stream to fairseq's loop, in epochs of a fixed number of updates.

The stream knows no epochs, so one loader and its workers last for the whole run.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fairseq.data.iterators import CountingIterator, EpochBatchIterating
from torch.utils.data import DataLoader

from fairseq_plugins.data.streaming.stream_collation import StreamCollater
from fairseq_plugins.data.streaming.stream_datasets import TrainingStream
from fsdp_mt.errors import FsdpMtError
from fsdp_mt.stream.cutting import BatchLimits
from fsdp_mt.stream.draws import Catalog, Sentences
from fsdp_mt.stream.micro_batches import MicroBatches, Mix, Place
from fsdp_mt.torch_compat import end_workers_of

STATE = "stream"  # the key of all that fairseq's own iterators don't save


@dataclass(frozen=True)
class Serving:
    """How a run takes its micro-batches."""

    limits: BatchLimits
    seed: int
    rank: int
    ranks: int
    update_freq: tuple[int, ...]  # by epoch
    num_workers: int
    buffer_size: int


class _Position(NamedTuple):
    """After one of this rank's micro-batches."""

    epoch: int
    done: int  # of its micro-batches in the epoch
    updates: int  # that have begun, including any that fp16 has dropped
    micro_batches: int  # of all ranks in the whole run
    place: Place


class _Order(NamedTuple):
    sentences: Sentences
    number: int  # in the whole run


@dataclass(frozen=True)
class _Filler:
    """The dataset of a DataLoader whose indices are orders."""

    collate: StreamCollater
    finish: Callable[[Any], Any]
    serving: Serving

    def __getitem__(self, order: _Order) -> Any:
        seed = (self.serving.seed % 2**32, order.number)
        try:
            return self.finish(self.collate(order.sentences, self.serving.limits, seed))
        except (FsdpMtError, FileNotFoundError, PermissionError) as error:
            return error  # torch would replace its message with the worker's traceback


def _as_it_is(sample: Any) -> Any:
    return sample


class StreamIterator(EpochBatchIterating):
    """`updates` is the number that the run has taken, which places it among the stages."""

    def __init__(self, dataset: TrainingStream, serving: Serving, epoch: int, updates: int) -> None:
        self.dataset, self.serving = dataset, serving
        self.collate_fn: Callable[[Any], Any] = _as_it_is  # the workers' last step
        collate, limits = dataset.collate, serving.limits
        self._catalog = Catalog(collate.sources, collate.added, serving.seed)
        stretch = functools.partial(collate.stretch, in_rows=limits.rows is not None)
        self.mixes = [Mix.of(self._catalog, s, limits, stretch) for s in dataset.schedule.shares]
        self._batches = MicroBatches(self._catalog, limits, self._mix_after(updates))
        self._position = _Position(epoch, 0, updates, 0, self._batches.place)
        self.epoch = epoch
        self._fetched: collections.deque[Future[tuple[Any, _Position]]] = collections.deque()
        self._fetch: Callable[[], None] | None = None
        self._running = contextlib.ExitStack()

    def _mix_after(self, updates: int) -> Mix:
        return self.mixes[self.dataset.schedule.stage_after(updates)]

    # Epochs.

    def frequency(self, epoch: int) -> int:
        return self.serving.update_freq[min(epoch, len(self.serving.update_freq)) - 1]

    def updates_in(self, epoch: int) -> int:
        """As many as draw about `len(dataset)` pairs, at the first stage's pairs in a batch."""
        in_update = self.mixes[0].draws_in_batch * self.serving.ranks * self.frequency(epoch)
        return max(1, round(len(self.dataset) / in_update))

    def _length(self, epoch: int) -> int:
        return self.updates_in(epoch) * self.frequency(epoch)

    def __len__(self) -> int:
        return self._length(self.epoch)

    @property
    def iterations_in_epoch(self) -> int:
        return self._position.done if self._position.epoch == self.epoch else 0

    def end_of_epoch(self) -> bool:
        return self.iterations_in_epoch == len(self)

    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    @property
    def first_batch(self) -> dict[str, Any]:
        return self.dataset.collate(self.mixes[0].example)

    def next_epoch_itr(self, *args: Any, **kwargs: Any) -> CountingIterator:
        self.epoch = self.next_epoch_idx
        samples = (self._next() for _ in itertools.count())
        return CountingIterator(samples, start=self.iterations_in_epoch, total=len(self))

    # The loader, which runs ahead of the position.

    def _next(self) -> Any:
        if self._fetch is None:
            self._fetch = self._start()
        while len(self._fetched) <= self.serving.buffer_size:
            self._fetch()
        sample, position = self._fetched.popleft().result()
        if isinstance(sample, Exception):
            self.close()
            raise sample
        self._position = position
        return sample

    def _start(self) -> Callable[[], None]:
        positions: collections.deque[_Position] = collections.deque()
        on_gpu = torch.cuda.is_initialized()
        loader: DataLoader[Any] = DataLoader(
            _Filler(self.dataset.collate, self.collate_fn, self.serving),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._orders(positions.append),
            num_workers=self.serving.num_workers,
            collate_fn=_as_it_is,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # or else it draws from the global one
        )
        # One thread keeps the order, and takes the planning off the thread that trains.
        device = torch.cuda.current_device() if on_gpu else -1
        thread = ThreadPoolExecutor(1, "stream", torch.cuda.set_device, (device,))
        # It starts before the workers. torch reports a dead one at any line, and a thread whose
        # start that interrupts is never told to end, so the process could not exit.
        thread.submit(lambda: None).result()
        self._running.callback(end_workers_of, batches := iter(loader))
        samples = zip(batches, iter(positions.popleft, None), strict=False)
        self._running.callback(thread.shutdown, cancel_futures=True)
        return lambda: self._fetched.append(thread.submit(next, samples))

    def _orders(self, report: Callable[[_Position], None]) -> Iterator[_Order]:
        epoch, done, updates, count, _ = self._position
        rank, ranks = self.serving.rank, self.serving.ranks
        while True:
            if done == self._length(epoch):
                epoch, done = epoch + 1, 0
            self._batches.switch(self._mix_after(updates))
            updates += 1
            for _ in range(self.frequency(epoch)):
                order = _Order(self._batches.take(ranks, rank), count + rank)
                done, count = done + 1, count + ranks
                report(_Position(epoch, done, updates, count, self._batches.place))
                yield order

    def close(self) -> None:
        """End the workers. Another epoch would start new ones, at the position."""
        if self._fetch:
            self._running.close()
            self._fetched.clear()
            self._fetch = None
            self._batches.return_to(self._position.place)

    # The state, which is the same on all ranks.

    def state_dict(self) -> dict[str, Any]:
        done = 0 if self.end_of_epoch() else self.iterations_in_epoch
        own = {
            "epoch_updates": [done // self.frequency(self.epoch), self.updates_in(self.epoch)],
            "updates": self._position.updates,
            "micro_batches": self._position.micro_batches,
            **self._batches.state_at(self._position.place),
        }
        shared = {"version": 2, "epoch": self.next_epoch_idx, "iterations_in_epoch": done}
        return shared | {"shuffle": True, STATE: own}

    def load_state_dict(self, state: dict[str, Any], updates: int | None = None) -> None:
        """With `updates`, the stages count on from that number instead of the saved one."""
        self.close()
        own, self.epoch = state[STATE], state["epoch"]
        updates = own["updates"] if updates is None else updates
        self._batches.restore(own, self._mix_after(max(updates - 1, 0)))
        (done, then), now = own["epoch_updates"], self.updates_in(self.epoch)
        done = min(math.ceil(done * now / then), now - 1) * self.frequency(self.epoch)
        place = self._batches.place
        self._position = _Position(self.epoch, done, updates, own["micro_batches"], place)
