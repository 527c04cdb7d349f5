"""The places where fairseq calls `torch.load`, which since torch 2.6 refuses its classes."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq.checkpoint_utils import load_checkpoint_to_cpu as stock_load
from fairseq.file_io import PathManager

from fairseq_plugins.checkpoint_files import check_format, safe_loading


def load_checkpoint_to_cpu(path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Loads what fairseq stores, and still runs no pickled code."""
    with safe_loading(PathManager.get_local_path(path)):
        state = stock_load(path, *args, **kwargs)
    check_format(state, path)
    return state


def broadcast_object(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
    """fairseq's sends objects between the ranks of a job through `torch.load`."""
    box = [obj]
    dist.broadcast_object_list(box, src_rank, group, dist_device)
    return box[0]
