"""Any element-wise optimizer of fairseq's, on a sharded model."""

from typing import Any

import torch
from fairseq import optim
from fairseq.optim.adam import FairseqAdam
from omegaconf import DictConfig

from fairseq_plugins.adapters.optimizer_adapter import ScalingOptimizer
from fsdp_mt import devices
from fsdp_mt.errors import OptionError
from fsdp_mt.optim.adam import FusedAdam
from fsdp_mt.optim.norm import squared_norm
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.shard_layout import Layout


class ShardedOptimizer(ScalingOptimizer):
    """Steps this rank's slice of each parameter, as the plain optimizer would step the whole."""

    def __init__(self, cfg: DictConfig, model: FullyShardedDataParallel) -> None:
        self._model = model
        self._squared_norm: float | None = None  # from `all_reduce_grads`, for `clip`
        layout = Layout(model)
        self._shards = [shard for shard in layout.shards if shard.master.requires_grad]
        inner = optim.build_optimizer(cfg.optimizer, [entry.local for entry in layout.trained()])
        if not inner.supports_flat_params:
            raise OptionError(
                f"--optimizer {cfg.optimizer._name} needs whole tensors, and FSDP gives it slices. "
                "Use adam, cpu_adam or another optimizer that works element by element."
            )
        # A subclass may take another step than Adam's.
        if type(inner) is FairseqAdam and not (inner.cfg.use_old_adam or inner.cfg.fp16_adam_stats):
            inner.optimizer = FusedAdam(inner.params, **inner.optimizer_config)
        super().__init__(cfg, inner)

    def backward(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:  # or else LayerDrop has skipped all that isn't frozen
            super().backward(loss)

    def all_reduce_grads(self, module: Any) -> None:
        """Hand the reduced gradients to the slices of the parameters that any rank has used.

        The norm comes out of the same collective, and so out of the same wait for the device.
        """
        reduced = [shard for shard in self._shards if shard.master.grad is not None]
        flats: list[Any] = [shard.master.grad for shard in reduced]
        squares = squared_norm(flats)
        slices = [param for shard in reduced for param in shard.slices]
        grads = [grad for shard in reduced for grad in shard.split_shard(shard.master.grad)]
        for param, grad in zip(slices, grads, strict=True):  # while the device is still at work
            param.grad = grad

        device = self._model.compute_device
        here = torch.tensor(
            [used for shard in reduced for used in shard.gradient.used], dtype=torch.float64
        )
        sums = torch.cat([devices.upload_batch(part, device) for part in (squares[None], here)])
        self._squared_norm, *anywhere = self._model.sum_over_shards(sums).tolist()
        for param, is_used in zip(slices, anywhere, strict=True):
            if not is_used:
                param.grad = None

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Any = None) -> torch.Tensor:
        """For fairseq's callers, which expect a tensor."""
        return torch.tensor(self.clip(max_norm))

    def clip(self, max_norm: float) -> float:
        """Clip by the norm over all ranks, and return it. In fp16, raise if it overflowed."""
        if self._squared_norm is None:
            self.all_reduce_grads(self._model)
        squares: Any = self._squared_norm
        norm, self._squared_norm = squares**0.5 * self.factor, None
        if self.scaler is not None:
            self.scaler.check_overflow(norm)
        if max_norm > 0:
            self.multiply_grads(min(1.0, max_norm / (norm + 1e-6)))
        return norm

    def zero_grad(self) -> None:
        super().zero_grad()
        self._squared_norm = None
        for shard in self._shards:
            shard.master.grad = None
