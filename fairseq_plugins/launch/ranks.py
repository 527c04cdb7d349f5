"""Starts ranks on CPUs as well as GPUs, and reports the first cause when one of them fails."""

import contextlib
import datetime
import functools
import inspect
import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed import utils as stock
from torch.multiprocessing.spawn import ProcessException

from fairseq_plugins.checkpoints.reading import trust_checkpoints
from fairseq_plugins.config.checks import check_run, stock_only_feature
from fairseq_plugins.config.pipeline_options import count_pipelines, is_pipelined, take_devices
from fairseq_plugins.launch import signals, slurm, sweeps
from fairseq_plugins.launch.training_run import run_training
from fairseq_plugins.training.model_setup import fsdp_options
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fsdp_mt.devices import tune_malloc_of_children
from fsdp_mt.errors import FsdpMtError, OptionError, TrainingError, describe

_stock_call_main = inspect.unwrap(stock.call_main)  # from under the start-up hook's wrapper
_stock_distributed_main = stock.distributed_main

_Main = Callable[..., Any]


def call_main(cfg: Any, main: _Main, **kwargs: Any) -> None:
    """Stands in for fairseq's, which serves validation and interactive decoding too."""
    try:
        if Path(inspect.getfile(main)).name == "train.py":
            with sweeps.as_hydras_job(cfg):
                launch_training(cfg, main, **kwargs)
        else:
            launch(cfg, main, **kwargs)
    except (FsdpMtError, FileNotFoundError, PermissionError) as error:
        raise SystemExit(describe(error)) from error


def launch_training(cfg: Any, main: _Main, **kwargs: Any) -> None:
    check_run(cfg)
    is_ours = stock_only_feature(cfg) is None
    launch(cfg, functools.partial(run_training, main) if is_ours else main, **kwargs)


def launch(cfg: Any, main: _Main, **kwargs: Any) -> None:
    """Run `main(cfg)` on every rank that this process is responsible for."""
    options = cfg.distributed_training
    if not (uses_cuda(cfg) or cfg.common.tpu) and options.distributed_backend == "nccl":
        options.distributed_backend = "gloo"
    by_torchrun = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= set(os.environ)
    is_local = not (options.distributed_init_method or by_torchrun or options.distributed_port > 0)
    if is_local:
        slurm.warn_if_tasks_stay_apart()
    if cfg.common.tpu or (is_local and options.distributed_world_size == 1):
        _run_here(cfg, main, kwargs)
        return

    with tempfile.TemporaryDirectory(prefix="fsdp-mt-") as scratch:
        cpu_ranks = None
        is_placed = options.distributed_init_method or by_torchrun
        if not is_placed and (is_pipelined(cfg) or not options.pipeline_model_parallel):
            if not is_local and slurm.is_in_job():
                cpu_ranks = slurm.join_job(cfg)
            elif options.distributed_world_size > 1:
                _meet_on_this_machine(cfg, Path(scratch))
        _infer_init_method(cfg)
        cause = Path(scratch, "cause")
        if options.distributed_init_method and not options.distributed_no_spawn:
            kwargs["cause_file"] = cause
            # It warns that it ends the other ranks, which only buries the cause.
            logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
        try:
            if "cause_file" in kwargs:
                _spawn_ranks(cfg, main, kwargs, cpu_ranks)
            else:
                _run_here(cfg, main, kwargs)
        except ProcessException as error:
            killer = getattr(error, "signal_name", None)
            if cause.exists() and killer != "SIGKILL":
                raise SystemExit(cause.read_text(encoding="utf-8")) from None
            if killer is None:
                raise
            hint = " The system does that when memory runs out." if killer == "SIGKILL" else ""
            if killer == "SIGABRT" and uses_cuda(cfg):
                hint = " NCCL does that when a rank waits longer than --fsdp-timeout."
            raise TrainingError(f"Rank {error.error_index} was ended by {killer}.{hint}") from error


def _run_here(cfg: Any, main: _Main, kwargs: dict[str, Any]) -> None:
    if is_pipelined(cfg) and cfg.distributed_training.distributed_init_method is None:
        main(cfg, **kwargs)  # all that fairseq would do, but for checking a pipeline of its own
    else:
        _stock_call_main(cfg, main, **kwargs)


def _infer_init_method(cfg: Any) -> None:
    """fairseq's set-up of a pipeline needs GPUs and a balance, so it is not told about ours."""
    options = cfg.distributed_training
    was_on = options.pipeline_model_parallel
    options.pipeline_model_parallel = was_on and not is_pipelined(cfg)
    stock.infer_init_method(options)
    options.pipeline_model_parallel = was_on


def _meet_on_this_machine(cfg: Any, scratch: Path) -> None:
    options = cfg.distributed_training
    if uses_cuda(cfg) and options.distributed_world_size > torch.cuda.device_count():
        raise OptionError(
            f"--distributed-world-size is {options.distributed_world_size}, but this machine has "
            f"{torch.cuda.device_count()} GPUs. Lower it, add --cpu, or launch with torchrun."
        )
    if options.distributed_no_spawn:
        raise OptionError("--distributed-no-spawn needs a launcher, such as torchrun. Drop it.")
    options.distributed_init_method = (scratch / "store").as_uri()  # a file can't be a busy port
    loopbacks = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if loopbacks:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopbacks[0])


def _spawn_ranks(cfg: Any, main: _Main, kwargs: dict[str, Any], cpu_ranks: int | None) -> None:
    """`cpu_ranks` is this machine's share of them, if a scheduler has set it."""
    options = cfg.distributed_training
    count = options.distributed_world_size
    if uses_cuda(cfg):
        room = count_pipelines(cfg) if is_pipelined(cfg) else torch.cuda.device_count()
        count = min(options.distributed_world_size, room)
    elif cpu_ranks:
        count = cpu_ranks
    elif options.nprocs_per_node > 1 and not torch.cuda.is_available():  # else it counts GPUs
        count = min(count, options.nprocs_per_node)
    kwargs["start_rank"], options.distributed_rank = options.distributed_rank, None
    if not uses_cuda(cfg):
        tune_malloc_of_children()
        if "OMP_NUM_THREADS" not in os.environ:
            kwargs["threads"] = max(1, torch.get_num_threads() // count)
    ranks: Any = torch.multiprocessing.spawn(distributed_main, (main, cfg, kwargs), count, False)

    def pass_on(number: int) -> None:
        for process in ranks.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    with signals.handled_by(pass_on):
        # When one fails, the others get SIGTERM, which they only note, and soon SIGKILL.
        while not ranks.join(grace_period=1):
            pass


def distributed_main(index: int, main: _Main, cfg: Any, kwargs: dict[str, Any]) -> None:
    """A rank's whole life. Unpickling this function is what loads the plugin in a spawned rank."""
    cause_file: Path | None = kwargs.pop("cause_file", None)
    if threads := kwargs.pop("threads", None):
        torch.set_num_threads(threads)
    if cause_file is not None:
        # Or else every epoch's data workers are spawned too, and import torch for seconds.
        multiprocessing.set_start_method(None, force=True)
    timeout = fsdp_options(cfg).timeout
    trust_checkpoints(fsdp_options(cfg).trust_checkpoint)

    def run(cfg: Any, **kwargs: Any) -> None:
        if dist.is_initialized():
            # fairseq sends everything through this group, and makes it on first use.
            with _threads_that_wait_their_turn():
                group = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
            stock.get_global_group._global_group = group
        main(cfg, **kwargs)

    try:
        if is_pipelined(cfg):  # fairseq takes the index for both the rank and the device
            if cfg.distributed_training.distributed_rank is None:
                cfg.distributed_training.distributed_rank = kwargs.pop("start_rank", 0) + index
            index = take_devices(cfg, index)
        elif uses_cuda(cfg) and index >= torch.cuda.device_count():
            raise OptionError(
                f"This machine has {torch.cuda.device_count()} GPUs, but more ranks. Start one for "
                "each GPU, or add --cpu."
            )
        _stock_distributed_main(index, run, cfg, kwargs)
    except Exception as error:
        message = _explain(error, cfg.distributed_training.distributed_rank, timeout)
        if cause_file is None:
            raise SystemExit(message) from error
        # The other ranks fail next, for want of this one. The first to write is the cause.
        with contextlib.suppress(FileExistsError), cause_file.open("x", encoding="utf-8") as file:
            file.write(message)
        sys.exit(1)
    if dist.is_initialized():
        del stock.get_global_group._global_group
        dist.destroy_process_group()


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
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
