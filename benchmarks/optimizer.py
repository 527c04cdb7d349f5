"""Times a whole optimizer step on 100M parameters: normalising, clipping and Adam, on one thread.

python -m benchmarks.optimizer
"""

import statistics
from collections.abc import Callable, Sequence

import torch
from fairseq.optim.adam import Adam
from fairseq.utils import clip_grad_norm_

from benchmarks.operations import seconds
from fsdp_mt.optim.adam import FusedAdam
from fsdp_mt.optim.norm import squared_norm

# Eight layers of Transformer-big, as FSDP gives them to an optimizer and as a plain model does.
LAYOUTS: dict[str, Sequence[Sequence[int]]] = {
    "a flat tensor for each layer": [(12 * 1024**2,)] * 8,
    "separate matrices": [(1024, 1024)] * 32 + [(4096, 1024)] * 16,
}
TOKENS, CLIP, ROUNDS = 4096, 1.0, 9
OPTIONS = {"lr": 1e-4, "weight_decay": 0.01}

_Step = Callable[[], None]


def fairseq_step(params: list[torch.Tensor], grads: list[torch.Tensor]) -> _Step:
    adam = Adam(params, **OPTIONS)

    def step() -> None:
        for grad in grads:
            grad.mul_(1 / TOKENS)
        clip_grad_norm_(params, CLIP)
        adam.step()

    return step


def clipping_scale(grads: list[torch.Tensor]) -> float:
    return max(TOKENS, float(squared_norm(grads)) ** 0.5 / CLIP)


def our_step(params: list[torch.Tensor], grads: list[torch.Tensor]) -> _Step:
    adam = FusedAdam(params, OPTIONS["lr"], weight_decay=OPTIONS["weight_decay"])
    return lambda: adam.step(scale=clipping_scale(grads))


def deepspeed_step(params: list[torch.Tensor], grads: list[torch.Tensor]) -> _Step:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    adam = DeepSpeedCPUAdam(params, **OPTIONS)

    def step() -> None:  # as in its ZeRO optimizer: a norm, one pass to scale, and the kernel
        torch._foreach_mul_(grads, 1 / clipping_scale(grads))
        adam.step()

    return step


def compare(layout: str, shapes: Sequence[Sequence[int]]) -> None:
    fresh = [torch.randn(shape) for shape in shapes]
    grads = [torch.empty(shape) for shape in shapes]
    steps = {}
    for name, build in (
        ("fsdp-mt", our_step),
        ("fairseq", fairseq_step),
        ("DeepSpeed", deepspeed_step),
    ):
        params = [torch.randn(shape, requires_grad=True) for shape in shapes]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        try:
            steps[name] = build(params, grads)
        except ImportError:
            print(f"{name} is not installed.")

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, step in steps.items():
            torch._foreach_copy_(grads, fresh)
            times[name].append(seconds(step))
    print(f"{sum(grad.numel() for grad in grads):,} parameters, in {layout}")
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own[1:], times["fsdp-mt"][1:], strict=True)]
        median, ratio = statistics.median(own[1:]), statistics.median(ratios)
        print(f"{name:<10}{median:6.3f} s{ratio:6.2f} times ours")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for item in LAYOUTS.items():
        compare(*item)
