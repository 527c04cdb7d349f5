"""Loss scaling and clipping for an optimizer that sees only this rank's shards."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, MemoryEfficientFP16Optimizer

from fsdp_mt.optim.norm import squared_norm


class ShardedOptimizer(MemoryEfficientFP16Optimizer):
    """Collects normalising, unscaling and clipping into one factor, which the step applies.

    fairseq's class of this job is named for fp16, but it only needs its scaler taken out to serve
    fp32 and bf16. The weights that it steps are fp32 in every case.
    """

    def __init__(self, cfg: Any, optimizer: FairseqOptimizer) -> None:
        if not cfg.common.fp16:
            cfg = copy.deepcopy(cfg)
            cfg.common.bf16, cfg.common.fp16_scale_window = True, 1  # how to ask for no scaler
        super().__init__(cfg, None, optimizer, allow_unsupported=True)

    def clip_grad_norm(
        self, max_norm: float, sum_over_ranks: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Clip by the norm over all shards, and return it. In fp16, raise if it overflowed."""
        squares = squared_norm(param.grad for param in self.params if param.grad is not None)
        norm = float(sum_over_ranks(squares)) ** 0.5 * self._multiply_factor
        if self.scaler is not None:
            self.scaler.check_overflow(norm)
        if max_norm > 0:
            self._multiply_factor *= min(1.0, max_norm / (norm + 1e-6))
        return torch.tensor(norm)
