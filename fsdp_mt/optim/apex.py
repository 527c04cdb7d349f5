"""The optimizer kernels of NVIDIA's apex, for GPU tensors.

No tensor may be empty: apex launches its last batch only when it gets to a tensor's last element.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch

_CHUNK = 2048 * 32  # what apex's own callers pass
_DECOUPLED_DECAY = _CORRECT_BIAS = 1


@functools.cache
def _kernels() -> Any:
    """PyPI's `apex` is a web toolkit, so this asks for the extension and not for the package."""
    try:
        kernels = importlib.import_module("amp_C")
    except ImportError:
        return None
    return kernels if hasattr(kernels, "multi_tensor_adam_capturable") else None


def serves(tensors: Sequence[torch.Tensor]) -> bool:
    if _kernels() is None:
        return False
    is_fit = all(tensor.is_cuda and tensor.dtype == torch.float32 for tensor in tensors)
    return is_fit and len({tensor.device for tensor in tensors}) == 1


def adam(
    tensors: Sequence[Sequence[torch.Tensor]],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    scale: float,
) -> None:
    """AdamW's update number `step`, with the gradients divided by `scale`.

    Args:
        tensors: the gradients, the weights, the first moments and the second.
    """
    scalar = functools.partial(torch.full, (1,), device=tensors[0][0].device)
    _kernels().multi_tensor_adam_capturable(
        *(_CHUNK, scalar(0, dtype=torch.int32), tensors, scalar(lr, dtype=torch.float32)),
        *(*betas, eps, scalar(step, dtype=torch.int32), _DECOUPLED_DECAY, _CORRECT_BIAS),
        *(weight_decay, scalar(1 / scale, dtype=torch.float32)),
    )


def norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm of all elements, of shape (1)."""
    overflow = torch.zeros(1, dtype=torch.int32, device=tensors[0].device)
    return _kernels().multi_tensor_l2norm(_CHUNK, overflow, [list(tensors)], False)[0]
