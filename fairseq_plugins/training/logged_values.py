"""Brings an update's logged values from the device to the host, in one read."""

from typing import Any

import numpy as np
import torch
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_plugins.tasks.directions import reports_losses
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.torch_compat import tree_flatten, tree_unflatten

_KNOWN_TASKS = (FairseqTask, TranslationTask, TranslationMultiSimpleEpochTask, FsdpTranslationTask)


def takes_numbers(task: Any, criterion: Any) -> bool:
    """Whether all code that will see the logs is known to treat numbers as it does tensors."""
    known = [each.reduce_metrics for each in _KNOWN_TASKS]
    return reports_losses(criterion) and type(task).reduce_metrics in known


def read_tensors(logs: Any, device: torch.device) -> Any:
    """The logs with a number or an array in the place of each tensor."""
    leaves, structure = tree_flatten(logs)
    tensors = {place: leaf for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)}
    if not tensors:
        return logs
    first, *others = (tensor.detach().reshape(-1).to(device) for tensor in tensors.values())
    values = torch.cat([first.double(), *others]).cpu().numpy()
    for place, tensor in tensors.items():
        part, values = np.split(values, [tensor.numel()])
        part = part if tensor.is_floating_point() else part.astype(np.int64)
        leaves[place] = part.reshape(tensor.shape) if tensor.ndim else part.item()
    return tree_unflatten(leaves, structure)


def loss_in(logs: list[dict[str, Any]]) -> float:
    """The sum of the losses. A task with several models logs one for each, as `NAME:loss`."""
    losses = (value for log in logs for key, value in log.items() if key.split(":")[-1] == "loss")
    return sum(float(torch.as_tensor(loss).sum()) for loss in losses)
