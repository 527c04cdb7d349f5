"""Gives a GPU rank that steps its optimizer on the host the cores to do so."""

import contextlib
import logging
import os
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from fairseq.distributed.utils import get_global_group

from fsdp_mt.distributed.collectives import all_gather_objects
from fsdp_mt.host import cores

logger = logging.getLogger(__name__)


def share_of_cores(data_workers: int) -> AbstractContextManager[None]:
    """Every rank must enter it, before it builds the model and so fills its first host buffers."""
    address = cores.pci_address(torch.cuda.get_device_properties(torch.cuda.current_device()))
    own = cores.read_rank_cpus(address, frozenset(os.sched_getaffinity(0)))
    # No launcher's variables tell which CPUs the other ranks may use, or where their GPUs are.
    ranks = all_gather_objects(own, get_global_group()) if dist.is_initialized() else [own]
    if setting := cores.users_setting(os.environ):
        logger.info(
            "Threads for the optimizer on the host: %d. They are left as they are, because of %s.",
            *(torch.get_num_threads(), setting),
        )
        return contextlib.nullcontext()
    share = cores.choose_share(own, ranks, data_workers)
    logger.info(
        "Threads for the optimizer on the host: %d, on %s. OMP_NUM_THREADS overrides that.",
        *(share.threads, _describe(share, own)),
    )
    return cores.running_on(share)


def _describe(share: cores.CoreShare, own: cores.RankCpus) -> str:
    if share.is_near_gpu:
        return f"{len(share.cpus)} CPUs of the GPU's NUMA node"
    reason = "has too few of them" if own.near_gpu else "is unknown or has none of them"
    return f"any of the rank's {len(share.cpus)} CPUs, as the GPU's NUMA node {reason}"
