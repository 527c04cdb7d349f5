"""One rank's process: its device, its process group, and what it says when it fails."""

import contextlib
import datetime
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.distributed import utils as stock
from omegaconf import DictConfig
from torch.multiprocessing.reductions import rebuild_storage_fd

from _fsdp_mt_hook.torchrun import end_with_torchrun
from fairseq_plugins.adapters.process_state import forget_global_group, set_global_group
from fairseq_plugins.config.pipeline_options import PipelineSettings
from fairseq_plugins.config.settings import LaunchSettings
from fairseq_plugins.launch.trust import bind_trust
from fsdp_mt.errors import FsdpMtError, OptionError, describe
from fsdp_mt.host.orphans import end_with_parent

_stock_distributed_main = stock.distributed_main


def distributed_main(
    index: int, main: Callable[..., Any], cfg: DictConfig, kwargs: dict[str, Any]
) -> None:
    """A rank's whole life. Unpickling this function is what loads the plugin in a spawned rank."""
    cause_file: Path | None = kwargs.pop("cause_file", None)
    launcher = multiprocessing.parent_process() if cause_file is not None else None
    if launcher and launcher.pid:
        end_with_parent(launcher.pid)
    else:
        end_with_torchrun()
    if threads := kwargs.pop("threads", None):
        torch.set_num_threads(threads)
    if cause_file is not None:
        # Or else every epoch's data workers are spawned too, and import torch for seconds.
        multiprocessing.set_start_method(None, force=True)
    utils.import_user_module(cfg.common)  # a pipeline's settings depend on the model's class
    options, settings = cfg.distributed_training, LaunchSettings.read(cfg)
    bind_trust(settings.trusts_checkpoints)
    joining = contextlib.ExitStack()

    def run(cfg: DictConfig, **kwargs: Any) -> None:
        joining.close()
        if dist.is_initialized():
            with _threads_that_wait_their_turn():
                group = dist.new_group(timeout=datetime.timedelta(seconds=settings.timeout))
            set_global_group(group)
        main(cfg, **kwargs)

    try:
        if settings.pipeline:  # fairseq takes the index for both the rank and the device
            if options.distributed_rank is None:
                options.distributed_rank = kwargs.pop("start_rank", 0) + index
            index = take_devices(settings.pipeline, index, settings.uses_cuda)
        elif settings.uses_cuda and index >= torch.cuda.device_count():
            raise OptionError(
                f"This machine has {torch.cuda.device_count()} GPUs, but more ranks. Start one for "
                "each GPU, or add --cpu."
            )
        with joining:
            if settings.uses_cuda:
                joining.enter_context(_new_groups_bound_to(index))
            _stock_distributed_main(index, run, cfg, kwargs)
    except Exception as error:
        message = _explain(error, options.distributed_rank, settings.timeout)
        if cause_file is None:
            raise SystemExit(message) from error
        # The other ranks fail next, for want of this one. The first to write is the cause.
        with contextlib.suppress(FileExistsError), cause_file.open("x", encoding="utf-8") as file:
            file.write(message)
        sys.exit(1)
    if launcher:  # which hears Ctrl-C too. Here it would now only print a traceback
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if dist.is_initialized():
        forget_global_group()
        dist.destroy_process_group()


def take_devices(pipeline: PipelineSettings, number: int, on_gpu: bool) -> int:
    """The `device_id` of the rank that runs this machine's n-th pipeline."""
    needed = (number + 1) * pipeline.width
    if on_gpu and needed > torch.cuda.device_count():
        raise OptionError(
            f"{number + 1} pipelines need {needed} GPUs, but this machine has "
            f"{torch.cuda.device_count()}. Start one process for each pipeline, not for each GPU."
        )
    return pipeline.home(number)


@contextlib.contextmanager
def _new_groups_bound_to(gpu: int) -> Iterator[None]:
    """From torch 2.16 on, NCCL binds the first group, and with it all later ones, to one GPU.

    fairseq names none, so torch takes LOCAL_RANK, or else guesses from the rank. Either is wrong
    for a pipeline, and may be for `--device-id`.
    """
    given = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = str(gpu)
    try:
        yield
    finally:
        del os.environ["LOCAL_RANK"]
        if given is not None:
            os.environ["LOCAL_RANK"] = given


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """On Linux, keep gloo threads that start in this context from interrupting others on waking.

    When every core computes, gloo's socket thread interrupts the thread whose lock it needs, and
    then spins for a whole time slice. That makes a small collective three times as slow.
    """
    is_adjustable = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    if not is_adjustable or dist.get_backend() != dist.Backend.GLOO:
        yield
        return
    with contextlib.suppress(OSError):  # a sandbox may forbid it, which costs only speed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _explain(error: Exception, rank: int, timeout: float) -> str:
    if isinstance(error, FsdpMtError | FileNotFoundError | PermissionError):
        return describe(error)
    if isinstance(error, RuntimeError) and "Timed out waiting" in str(error):
        return (
            f"fsdp-mt: Rank {rank} waited {timeout:g} seconds for another rank, which has stalled. "
            "If that rank is only slow, raise --fsdp-timeout."
        )
    if isinstance(error, RuntimeError) and "by peer" in str(error):
        return (
            f"fsdp-mt: Rank {rank} lost its connection to a rank that has died. See that one's log."
        )
    if sign := _sign_of_a_dead_worker(error):
        return (
            f"fsdp-mt: Rank {rank} has lost a data worker. {sign}. The system kills a worker when "
            "memory runs out, and a lower --num-workers takes less."
        )
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"


def _sign_of_a_dead_worker(error: Exception) -> str | None:
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return str(error).strip().rstrip(".")
    functions = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, ConnectionError | EOFError) and rebuild_storage_fd.__code__ in functions:
        return "It ended as it handed over a batch"
    return None
