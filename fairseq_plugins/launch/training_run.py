"""What surrounds fairseq's training loop on each rank."""

import contextlib
from collections.abc import Callable
from typing import Any

from fairseq_plugins.checkpoints.reading import trust_checkpoints
from fairseq_plugins.launch import signals
from fairseq_plugins.launch.host_threads import share_of_cores
from fairseq_plugins.planning.planner import warn_if_too_large
from fairseq_plugins.training.model_setup import fsdp_options
from fairseq_plugins.training.persistence import saving
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fsdp_mt.devices import limit_kernel_caches
from fsdp_mt.randomness import deterministic_kernels


def run_training(main: Callable[..., Any], cfg: Any, **kwargs: Any) -> None:
    """Run `main` until it ends or a signal stops it, and until its last checkpoint is written."""
    options = fsdp_options(cfg)
    trust_checkpoints(options.trust_checkpoint)
    limit_kernel_caches()
    if cfg.distributed_training.distributed_rank == 0:
        warn_if_too_large(cfg)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.caught())
        if uses_cuda(cfg) and cfg.distributed_training.cpu_offload:
            stack.enter_context(share_of_cores(cfg.dataset.num_workers))
        if options.deterministic:
            stack.enter_context(deterministic_kernels())
        if cfg.checkpoint.write_checkpoints_asynchronously:
            cfg.checkpoint.write_checkpoints_asynchronously = False  # or `main` asks for iopath
            stack.enter_context(saving.in_background(options.timeout))
        with contextlib.suppress(signals.Stop):
            main(cfg, **kwargs)
