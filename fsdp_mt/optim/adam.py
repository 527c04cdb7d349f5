"""fairseq's Adam on a fused kernel: apex's where it serves, or else torch's."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fsdp_mt.optim import apex
from fsdp_mt.torch_compat import fused_adamw_

_Tensors = tuple[torch.Tensor, ...]  # a gradient, its weights, and their two moments


class FusedAdam(torch.optim.Optimizer):
    """Adam with decoupled weight decay, in one pass over memory that also unscales the gradients.

    Its update and its state dict are those of fairseq's `adam`, so each resumes the other.
    """

    # fairseq asks for these.
    supports_flat_params = True
    supports_step_with_scale = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None, scale: float = 1.0) -> Any:
        """Take a step with the gradients divided by `scale`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # A layer that LayerDrop skipped is a step behind the others.
            by_step: dict[int, list[_Tensors]] = defaultdict(list)
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                state = self.state[param] or self._begin(param)
                step = state["step"] = int(state["step"]) + 1
                if param.numel():  # a rank may have no part of a sharded parameter
                    by_step[step] += [(grad, param, state["exp_avg"], state["exp_avg_sq"])]
            for step, tensors in by_step.items():
                self._update(tensors, step, group, scale)
        return loss

    def _begin(self, param: torch.Tensor) -> dict[str, Any]:
        state = self.state[param]
        state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        return state

    def _update(
        self, tensors: list[_Tensors], step: int, group: dict[str, Any], scale: float
    ) -> None:
        beta1, beta2 = group["betas"]
        # fairseq adds epsilon before the bias correction, and both kernels after it.
        eps = group["eps"] / math.sqrt(1 - beta2**step)
        grads, params, first, second = map(list, zip(*tensors, strict=True))
        if apex.serves(params):
            settings = (group["lr"], (beta1, beta2), eps, group["weight_decay"])
            apex.adam([grads, params, first, second], step, *settings, float(scale))
            return
        scalar = functools.partial(torch.full, (), dtype=torch.float32, device=params[0].device)
        # torch.optim's function around this kernel would add to a counter for each tensor.
        fused_adamw_(
            *(params, grads, first, second, [], [scalar(step)] * len(params)),
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if scale == 1 else scalar(float(scale)),
        )
