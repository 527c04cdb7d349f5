"""`fairseq-train` as a job's rank, with fsdp-mt or without."""

import contextlib
import itertools
import math
import shlex
import sys
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness.jobs import serve
from benchmarks.harness.trainees import PAD, Batch, peak_bytes

# No worker and no thread may still be collating when the measurement starts.
COLLATE_AHEAD = "--num-workers 0 --data-buffer-size 0"
PACKAGES = ("_fsdp_mt_hook", "fairseq_plugins", "fsdp_mt")

_Samples = list[dict[str, Any]]  # an update's micro-batches


class Content(NamedTuple):
    """An update's tokens, however they are laid out."""

    source_tokens: int
    target_tokens: int
    checksum: int


class FairseqTrainee:
    """fairseq's trainer, with batches that its own iterator has collated, and pinned for a GPU."""

    def __init__(self, trainer: Any, epochs: Any, updates: int) -> None:
        from fairseq.logging import metrics

        self._trainer, self._aggregate = trainer, metrics.aggregate
        self._updates = list(itertools.islice(_full_updates(trainer, epochs), updates))
        self._upcoming = iter(self._updates)
        trainer.begin_epoch(1)

    def update(self) -> Any:
        with self._aggregate("train_inner"):  # as in fairseq's loop
            return self._trainer.train_step(next(self._upcoming))

    def nats(self, result: Any) -> float:
        return math.nan if result is None else float(result["loss"]) * math.log(2)

    def micro_batch_methods(self) -> list[tuple[Any, str]]:
        return [(self._trainer.task, "train_step"), (self._trainer.get_criterion(), "forward")]

    def batches(self) -> list[list[Batch]]:
        return [[_arrays(sample) for sample in samples] for samples in self._updates]

    def contents(self) -> list[Content]:
        return [_content(batches) for batches in self.batches()]


def _full_updates(trainer: Any, epochs: Any) -> Iterator[_Samples]:
    """An epoch's last update is left out, as it can be short, or a dummy on some ranks."""
    size = trainer.cfg.optimization.update_freq[0]
    while True:
        samples = epochs.next_epoch_itr()
        if len(samples) <= size:
            sys.exit(f"An epoch has only {len(samples)} batches. Lower the tokens in a batch.")
        for _ in range((len(samples) - 1) // size):
            yield list(itertools.islice(samples, size))
        list(samples)  # fairseq starts the next epoch only when this one is used up
        epochs = trainer.get_train_iterator(epochs.next_epoch_idx, load_dataset=False)


def _arrays(sample: dict[str, Any]) -> Batch:
    inputs = sample["net_input"]
    tensors = (inputs["src_tokens"], inputs["prev_output_tokens"], sample["target"])
    return Batch(*(tensor.numpy() for tensor in tensors))


def _content(batches: list[Batch]) -> Content:
    source = np.concatenate([batch.source[batch.source != PAD] for batch in batches])
    target = np.concatenate([batch.target[batch.target != PAD] for batch in batches])
    tokens = np.concatenate([np.sort(source), np.sort(target)], dtype=np.int64)
    return Content(len(source), len(target), zlib.crc32(tokens.tobytes()))


@contextlib.contextmanager
def instead_of_the_loop(use: Callable[[FairseqTrainee], Any], updates: int) -> Iterator[None]:
    """Have `fairseq_cli.train` set a run up as usual, hand it to `use`, and then end."""
    from fairseq_cli import train

    def hand_over(cfg: Any, trainer: Any, task: Any, epochs: Any) -> tuple[list[None], bool]:
        use(FairseqTrainee(trainer, epochs, updates))
        return [None], True

    loop, train.train = train.train, hand_over
    try:
        yield
    finally:
        train.train = loop


def serve_trainer(line: Connection, flags: str, updates: int) -> None:
    """A rank that answers functions of its `FairseqTrainee`."""

    def use(trainee: FairseqTrainee) -> None:
        _check_one_checkout()
        serve(line, trainee)

    # fairseq tries its folder with a file of a fixed name, so jobs side by side can't share one.
    with instead_of_the_loop(use, updates):
        _run(f"{flags} {COLLATE_AHEAD} --save-dir checkpoints")


def _check_one_checkout() -> None:
    """An installed fsdp-mt could otherwise stand in for a part of the one to be measured."""
    modules = [sys.modules[name] for name in PACKAGES if name in sys.modules]
    folders = {str(Path(module.__path__[0]).resolve().parent) for module in modules}
    if len(folders) > 1:
        sys.exit(f"fsdp-mt's packages were imported from several folders: {sorted(folders)}.")


def fairseq_train(line: Connection, flags: str) -> None:
    """A rank of fairseq's whole loop. Each message starts an update, whose answer is the peak."""
    from fairseq_cli import train

    after_update = train.validate_and_save

    def report_then_wait(*args: Any) -> Any:
        line.send(peak_bytes())
        line.recv()
        return after_update(*args)

    train.validate_and_save = report_then_wait
    line.recv()
    _run(flags)
    print(f"The whole run's peak was {peak_bytes()} bytes.")


def _run(flags: str) -> None:
    from fairseq_cli import train

    if "--user-dir" not in flags and not torch.cuda.is_available():
        from benchmarks.harness import stock_on_cpu

        stock_on_cpu.apply()
    sys.argv = ["fairseq-train", *shlex.split(flags)]
    train.cli_main()
