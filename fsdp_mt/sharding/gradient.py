"""A sharded parameter's gradient, on its way from backward passes to `master.grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_mt import devices
from fsdp_mt.distributed import collectives

HostAddition = Callable[[], Any]  # adds a download to `master.grad`, once it has arrived


class ShardedGradient:
    """All sums are in the master's precision, wherever they are kept."""

    def __init__(
        self, master: nn.Parameter, pieces: int, replicas: Any, device: torch.device, offload: bool
    ) -> None:
        self._master = master
        self._replicas = replicas
        self._device = device
        self._offload = offload
        self._host: Tensor | None = None
        # Which pieces have had a gradient on this rank since `master.grad` was last cleared.
        self.used = [False] * pieces
        self.whole_sum: Tensor | None = None  # this rank's own, not yet reduced
        self._shard_sum: Tensor | None = None  # reduced, and not yet offloaded
        self._awaits_average = False  # whether the replicas' sums may differ

    @property
    def is_unfinished(self) -> bool:
        """Whether `master.grad` lacks something that earlier backward passes have made."""
        is_kept = self.whole_sum is not None or self._shard_sum is not None
        return is_kept or (self._awaits_average and self._master.grad is not None)

    def drop_sums(self) -> None:
        self.whole_sum = self._shard_sum = None

    def note_use(self, grads: Sequence[Tensor | None]) -> None:
        if self._master.grad is None and not self.is_unfinished:
            self.used = [False] * len(self.used)
        self.used = [used or grad is not None for used, grad in zip(self.used, grads, strict=True)]

    def keep_whole(self, full: Tensor) -> None:
        """Add a gradient of all ranks' shards to `whole_sum`."""
        if self.whole_sum is None:
            self.whole_sum = full.to(self._master.dtype)
        else:
            self.whole_sum.add_(full)

    def take_whole(self) -> Any:
        whole, self.whole_sum = self.whole_sum, None
        return whole

    def add_shard(self, grad: Tensor | None, average: bool, stays: bool) -> HostAddition | None:
        """Add a reduced gradient, which is on the compute device. Returns what the host must do.

        Args:
            grad: None to only finish the sum so far.
            average: whether to average the sum over the replicas. That leaves alone what they
                have averaged before, so it can wait for the last of many backward passes.
            stays: whether an offloaded sum stays on the device for now.
        """
        master = self._master
        total, self._shard_sum = self._shard_sum if self._offload else master.grad, None
        if total is None and grad is not None and stays and self._offload:
            # It may be the computing stream's memory, which would be reused during its download.
            grad = grad.clone()
        if grad is not None:
            total = grad.view_as(master) if total is None else total.add_(grad.view_as(master))
        if average and self._offload and master.grad is not None:
            so_far, master.grad = devices.upload(master.grad, self._device), None
            total = so_far if total is None else total.add_(so_far)
        assert total is not None
        if average:
            collectives.all_reduce(total, self._replicas).div_(self._replicas.size())
        self._awaits_average = self._replicas.size() > 1 and not average

        if not self._offload:
            master.grad = total
        elif stays:
            self._shard_sum = total
        elif master.grad is None:
            master.grad = devices.download(total, self.host_buffer())
        else:  # Adding on the device would send the sum so far over the bus too.
            arriving = devices.download(total, devices.host_buffer(master, self._device))
            return functools.partial(master.grad.add_, arriving)
        return None

    def host_buffer(self) -> Tensor:
        """The lasting home of an offloaded gradient."""
        if self._host is None:
            self._host = devices.host_buffer(self._master, self._device)
        return self._host
