"""What surrounds fairseq's training loop on each rank."""

import contextlib
import copy
import gc
import inspect
import logging.config
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from fairseq import trainer as fairseq_trainer
from omegaconf import DictConfig, open_dict

from fairseq_plugins.adapters.replacing import replaced
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.nodes import as_dict, config_with
from fairseq_plugins.config.settings import CheckpointSettings, RunSettings
from fairseq_plugins.launch import signals
from fairseq_plugins.launch.assembly import announcing_the_end, trainer_class
from fairseq_plugins.launch.host_threads import share_of_cores
from fairseq_plugins.launch.trust import bind_trust
from fairseq_plugins.planning.planner import warn_if_too_large
from fairseq_plugins.reporting import terminal_bar
from fairseq_plugins.reporting.run_record import RunRecord
from fairseq_plugins.training.persistence.writers import Writer, background_writer
from fsdp_mt.devices import limit_kernel_caches
from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError
from fsdp_mt.randomness import deterministic_kernels
from fsdp_mt.serialization.folder_lock import locked


def run_training(
    main: Callable[..., Any], cfg: DictConfig, record: RunRecord | None = None, **kwargs: Any
) -> None:
    """Run `main` until it ends or a signal stops it, and until its last checkpoint is written.

    Args:
        record: that of the launcher, if there is one.
    """
    settings = RunSettings.read(cfg)
    bind_trust(settings.launch.trusts_checkpoints)
    limit_kernel_caches()
    cfg = _with_hydras_logging_done(cfg)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_save_dir(cfg, settings.checkpoints, record))
        if is_first := cfg.distributed_training.distributed_rank == 0:
            warn_if_too_large(cfg)
        stack.enter_context(signals.caught())
        stack.enter_context(_collecting_afterwards())
        if settings.sharding and settings.sharding.on_gpu and settings.sharding.offloads:
            stack.enter_context(share_of_cores(settings.data.num_workers))
        if settings.step.deterministic:
            stack.enter_context(deterministic_kernels())
        writer, display, changes = Writer(), None, dict[str, Any]()
        if settings.checkpoints.write_checkpoints_asynchronously:
            writer = stack.enter_context(background_writer(settings.launch.timeout))
            # Our writer takes the place of fairseq's own way, which needs iopath.
            changes["checkpoint.write_checkpoints_asynchronously"] = False
        if _would_get_fairseqs_bar(cfg.common):
            changes["common.log_format"] = "simple"  # that bar takes the place of the log's lines
            if is_first and terminal_bar.can_draw():
                display = stack.enter_context(terminal_bar.progress_bar())
        if changes:
            ours = trainer_class(writer, display)
            stack.enter_context(replaced(fairseq_trainer, "Trainer", ours, inspect.getmodule(main)))
            cfg = config_with(cfg, changes)
        with contextlib.suppress(signals.Stop), announcing_the_end():
            main(cfg, **kwargs)


def run_stock_training(
    main: Callable[..., Any], cfg: DictConfig, record: RunRecord | None = None, **kwargs: Any
) -> None:
    """The same for a run on fairseq's own trainer."""
    cfg = _with_hydras_logging_done(cfg)
    settings = CheckpointSettings.read(cfg.checkpoint)
    with _own_save_dir(cfg, settings, record), _collecting_afterwards():
        main(cfg, **kwargs)


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """A trainer and its parts refer to each other, and hold the model's memory and the workers."""
    yield
    gc.collect()


def _would_get_fairseqs_bar(common: DictConfig) -> bool:
    """Without having asked for it."""
    return not (common.log_format or common.no_progress_bar) and terminal_bar.is_on_terminal()


def _with_hydras_logging_done(cfg: DictConfig) -> DictConfig:
    """fairseq would set it up later, and so remove the handler of the save directory's log."""
    if "job_logging_cfg" not in cfg or cfg.distributed_training.distributed_rank:
        return cfg
    logging.config.dictConfig(as_dict(cfg.job_logging_cfg))
    with open_dict(rest := copy.deepcopy(cfg)):
        del rest["job_logging_cfg"]
    return rest


@contextlib.contextmanager
def _own_save_dir(
    cfg: DictConfig, settings: CheckpointSettings, record: RunRecord | None
) -> Iterator[None]:
    """Rank 0 keeps other jobs out, and leaves the run's record. If one is in, all ranks raise."""
    is_first, refusal = cfg.distributed_training.distributed_rank == 0, None
    with contextlib.ExitStack() as stack:
        if not settings.no_save and is_first:
            try:
                stack.enter_context(locked(SaveDir(settings).lock))
            except CheckpointError as error:
                refusal = error
        if not settings.no_save and dist.is_initialized():
            refusal = collectives.broadcast_object(refusal, dist.group.WORLD)
        if refusal:
            raise refusal
        if record := record or RunRecord.of(cfg):
            stack.enter_context(record.kept(is_first))
        yield
