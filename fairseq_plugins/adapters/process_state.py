"""What fairseq keeps for the life of a process, and a run has to set or clear."""

import torch.distributed as dist
from fairseq.distributed.utils import get_global_group
from fairseq.logging import progress_bar


def set_global_group(group: dist.ProcessGroup) -> None:
    """fairseq sends everything through this group, and would make it on first use."""
    get_global_group._global_group = group


def forget_global_group() -> None:
    del get_global_group._global_group


def close_tensorboard_writers() -> None:
    while progress_bar._tensorboard_writers:
        progress_bar._tensorboard_writers.popitem()[1].close()
