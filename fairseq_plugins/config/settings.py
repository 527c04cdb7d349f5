"""What the step needs from a run's config, read once."""

from dataclasses import dataclass
from typing import Any

import torch

from fairseq_plugins.training.model_setup import fsdp_options
from fsdp_mt.batching.rows import Shape, usual_shape


@dataclass(frozen=True)
class StepSettings:
    seed: int
    dtype: torch.dtype  # of the computation
    rows: Shape | None  # the usual shape of a micro-batch, if sentences share rows
    casts_on_host: bool  # a batch's floats, before they are uploaded
    clip_norm: float
    has_ema: bool
    empty_cache_period: int

    @classmethod
    def of(cls, cfg: Any) -> "StepSettings":
        width = fsdp_options(cfg).row_width
        return cls(
            seed=cfg.common.seed,
            dtype=half_dtype(cfg) or torch.float32,
            rows=usual_shape(cfg.dataset.max_tokens, width) if width else None,
            casts_on_host=cfg.common.on_cpu_convert_precision,
            clip_norm=cfg.optimization.clip_norm,
            has_ema=cfg.ema.store_ema,
            empty_cache_period=cfg.common.empty_cache_freq,
        )


def half_dtype(cfg: Any) -> torch.dtype | None:
    """The 16-bit type that the run computes in, if any."""
    return torch.float16 if cfg.common.fp16 else torch.bfloat16 if cfg.common.bf16 else None
