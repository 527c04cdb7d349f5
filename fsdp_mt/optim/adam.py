"""fairseq's Adam on a fused kernel: apex's where it serves, or else torch's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adam import adam

from fsdp_mt.optim import apex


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
            by_step: dict[int, list[torch.Tensor]] = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    step = self._advance(param)
                    if param.numel():  # a rank may have no part of a sharded parameter
                        by_step[step].append(param)
            for step, params in by_step.items():
                self._update(params, step, group, scale)
        return loss

    def _advance(self, param: torch.Tensor) -> int:
        state = self.state[param]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
            )
        state["step"] = int(state["step"]) + 1
        return state["step"]

    def _update(self, params: list[Any], step: int, group: dict[str, Any], scale: float) -> None:
        beta1, beta2 = group["betas"]
        # fairseq adds epsilon before the bias correction, and both kernels after it.
        eps = group["eps"] / math.sqrt(1 - beta2**step)
        grads = [param.grad for param in params]
        first, second = ([self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq"))
        if apex.serves(params):
            settings = (group["lr"], (beta1, beta2), eps, group["weight_decay"])
            apex.adam([grads, params, first, second], step, *settings, float(scale))
            return
        on_device = {"dtype": torch.float32, "device": params[0].device}
        adam(
            params,
            grads,
            first,
            second,
            [],
            list(torch.full((len(params),), step - 1, **on_device)),  # torch adds the 1
            fused=True,
            grad_scale=None if scale == 1 else torch.full((), float(scale), **on_device),
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=eps,
        )
