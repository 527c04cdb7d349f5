"""What surrounds fairseq's training loop on each rank."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from fairseq import trainer as fairseq_trainer
from omegaconf import DictConfig

from fairseq_plugins.adapters.replacing import replaced
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.nodes import config_with
from fairseq_plugins.config.settings import CheckpointSettings, RunSettings
from fairseq_plugins.launch import signals
from fairseq_plugins.launch.assembly import trainer_class
from fairseq_plugins.launch.host_threads import share_of_cores
from fairseq_plugins.launch.trust import bind_trust
from fairseq_plugins.planning.planner import warn_if_too_large
from fairseq_plugins.training.persistence.writers import background_writer
from fsdp_mt.devices import limit_kernel_caches
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError
from fsdp_mt.randomness import deterministic_kernels
from fsdp_mt.serialization.folder_lock import locked


def run_training(main: Callable[..., Any], cfg: DictConfig, **kwargs: Any) -> None:
    """Run `main` until it ends or a signal stops it, and until its last checkpoint is written."""
    settings = RunSettings.read(cfg)
    bind_trust(settings.launch.trusts_checkpoints)
    limit_kernel_caches()
    if cfg.distributed_training.distributed_rank == 0:
        warn_if_too_large(cfg)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_save_dir(cfg))
        stack.enter_context(signals.caught())
        if settings.sharding and settings.sharding.on_gpu and settings.sharding.offloads:
            stack.enter_context(share_of_cores(settings.data.num_workers))
        if settings.step.deterministic:
            stack.enter_context(deterministic_kernels())
        if settings.checkpoints.write_checkpoints_asynchronously:
            writer = stack.enter_context(background_writer(settings.launch.timeout))
            ours = trainer_class(writer)
            stack.enter_context(replaced(fairseq_trainer, "Trainer", ours, inspect.getmodule(main)))
            # Our writer takes the place of fairseq's own way, which needs iopath.
            cfg = config_with(cfg, {"checkpoint.write_checkpoints_asynchronously": False})
        with contextlib.suppress(signals.Stop):
            main(cfg, **kwargs)
    gc.collect()  # a trainer and its parts refer to each other, and hold the model's memory


def run_stock_training(main: Callable[..., Any], cfg: DictConfig, **kwargs: Any) -> None:
    """The same for a run on fairseq's own trainer."""
    with _own_save_dir(cfg):
        main(cfg, **kwargs)


@contextlib.contextmanager
def _own_save_dir(cfg: DictConfig) -> Iterator[None]:
    """Rank 0 keeps other jobs out of the save directory. If one is there, all ranks raise."""
    settings, refusal = CheckpointSettings.read(cfg.checkpoint), None
    with contextlib.ExitStack() as stack:
        if not settings.no_save and cfg.distributed_training.distributed_rank == 0:
            try:
                stack.enter_context(locked(SaveDir(settings).lock))
            except CheckpointError as error:
                refusal = error
        if not settings.no_save and dist.is_initialized():
            refusal = collectives.broadcast_object(refusal, dist.group.WORLD)
        if refusal:
            raise refusal
        yield
