"""The private parts of fairseq's optimizers."""

import torch
from fairseq.optim import FairseqOptimizer, FP16Optimizer, MemoryEfficientFP16Optimizer
from omegaconf import DictConfig

# The state of a `DynamicLossScaler` that fairseq doesn't save.
SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")


class ScalingOptimizer(MemoryEfficientFP16Optimizer):
    """Collects normalising, unscaling and clipping into one factor, which the step applies.

    fairseq's class for that is named for fp16, but without its scaler it serves fp32 and bf16 too.
    """

    def __init__(self, cfg: DictConfig, inner: FairseqOptimizer) -> None:
        if cfg.common.fp16:
            super().__init__(cfg, None, inner, allow_unsupported=True)
        else:
            super(MemoryEfficientFP16Optimizer, self).__init__(cfg.optimizer)
            self.wrapped_optimizer, self.scaler = inner, None

    @property
    def factor(self) -> float:
        """By which the step will multiply the gradients."""
        return self._multiply_factor


def set_torch_optimizer(optimizer: FairseqOptimizer, inner: torch.optim.Optimizer) -> None:
    """Give a fairseq optimizer its first torch optimizer. Its setter only replaces one."""
    optimizer._optimizer = inner


def forget_applied_factor(optimizer: FairseqOptimizer) -> None:
    """In bf16, fairseq doesn't reset the gradients' factor after a step that has applied it."""
    if isinstance(optimizer, FP16Optimizer) and optimizer.scaler is None:
        optimizer._multiply_factor = 1.0
