"""Ranks that work for rank 0. It alone reads and writes, and sends the others their orders."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_mt.errors import FsdpMtError, TrainingError

_PATIENCE = datetime.timedelta(days=30)  # rank 0 may be waiting for its input. A death is noticed


class Crew:
    """By default, a process that is alone. `local_rank` and `local_size` are of its machine."""

    def __init__(
        self, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1
    ) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size

    @classmethod
    def of_torchrun(cls) -> "Crew":
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(rank, size, *local)

    @contextlib.contextmanager
    def joined(self, store: Path | None = None) -> Iterator["Crew"]:
        """Meet through that file, or else as torchrun has arranged."""
        method = store.as_uri() if store else "env://"
        dist.init_process_group("gloo", method, _PATIENCE, self.size, self.rank)
        try:
            yield self
        finally:
            dist.destroy_process_group()

    def take_device(self, kind: str, index: int | None) -> torch.device:
        if kind == "cuda" and self.size > 1:
            index = self.local_rank if index is None else index
            torch.cuda.set_device(index)
        return torch.device(kind) if index is None else torch.device(kind, index)

    def group_for(self, device: torch.device) -> Any:
        """The group for tensors on that device. Orders and results always go by gloo."""
        return dist.new_group(backend="nccl") if device.type == "cuda" else dist.group.WORLD

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """If the block fails on any rank, all raise the first rank's error."""
        errors: list[Any] = [None] * self.size
        try:
            yield
        except (FsdpMtError, OSError) as error:
            errors[self.rank] = error
        if self.size > 1:
            with _noticing_deaths():
                dist.all_gather_object(errors, errors[self.rank])
        for failure in filter(None, errors):
            raise failure

    def run(self, work: Callable[[Any], Any], orders: Sequence[Any]) -> list[Any]:
        """On rank 0: each rank's result for its order."""
        results: list[Any] = [None] * self.size
        with _noticing_deaths():
            dist.gather_object(_attempt(work, self._scatter(orders)), results)
        for error in (each for each in results if isinstance(each, FsdpMtError)):
            raise error
        return results

    def serve(self, work: Callable[[Any], Any]) -> None:
        """On the other ranks, until they are dismissed."""
        with _noticing_deaths():
            while (order := self._scatter(None)) is not None:
                dist.gather_object(_attempt(work, order))

    def dismiss(self) -> None:
        with _noticing_deaths():
            self._scatter([None] * self.size)

    def _scatter(self, orders: Sequence[Any] | None) -> Any:
        own: list[Any] = [None]
        dist.scatter_object_list(own, None if orders is None else list(orders))
        return own[0]


def _attempt(work: Callable[[Any], Any], order: Any) -> Any:
    try:
        return work(order)
    except FsdpMtError as error:
        return error


@contextlib.contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise TrainingError(
            "Another rank has ended. If it printed no error, it may have been killed for lack of "
            "memory."
        ) from error
