"""`--optimizer cpu_adam`, with fairseq's flags and without DeepSpeed."""

import ast
from collections.abc import Iterable
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer
from fairseq.optim.cpu_adam import FairseqCPUAdam

from fairseq_plugins.adapters.optimizer_adapter import set_torch_optimizer
from fsdp_mt.errors import OptionError
from fsdp_mt.optim.adam import FusedAdam


class CpuAdam(FairseqCPUAdam):
    def __init__(self, cfg: Any, params: Iterable[torch.nn.Parameter]) -> None:
        FairseqOptimizer.__init__(self, cfg)
        set_torch_optimizer(self, FusedAdam(params, **self.optimizer_config))

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return {
            "lr": self.cfg.lr[0],
            "betas": _parse_betas(self.cfg.adam_betas),
            "eps": self.cfg.adam_eps,
            "weight_decay": self.cfg.weight_decay,
        }


def _parse_betas(text: str) -> tuple[float, float]:
    try:
        beta1, beta2 = ast.literal_eval(text)
        if 0 <= beta1 < 1 and 0 <= beta2 < 1:
            return beta1, beta2
    except (SyntaxError, TypeError, ValueError):
        pass
    raise OptionError(f"--adam-betas takes two numbers below 1, like '(0.9, 0.98)', not {text!r}.")
