"""Starts ranks on CPUs as well as GPUs, and reports the first cause when one of them fails."""

import contextlib
import functools
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fairseq.distributed import utils as stock
from omegaconf import DictConfig
from torch.multiprocessing.spawn import ProcessException

from fairseq_plugins.adapters.replacing import stock_function
from fairseq_plugins.config.modes import stock_only_feature
from fairseq_plugins.config.nodes import as_dict, config_with, set_option
from fairseq_plugins.config.pipeline_options import PipelineSettings
from fairseq_plugins.config.settings import LaunchSettings
from fairseq_plugins.launch import signals, slurm
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.rank_process import distributed_main
from fairseq_plugins.launch.training_run import run_stock_training, run_training
from fairseq_plugins.reporting.run_record import RunRecord, copying_warnings
from fsdp_mt.devices import tune_malloc_of_children
from fsdp_mt.distributed.groups import stay_on_loopback
from fsdp_mt.errors import OptionError, TrainingError

_stock_call_main = stock_function(stock, "call_main")

_Main = Callable[..., Any]


def launch_training(cfg: DictConfig, main: _Main, **kwargs: Any) -> None:
    with copying_warnings() as warnings:
        check_run(cfg)
    run = run_stock_training if stock_only_feature(cfg) else run_training
    record = RunRecord.of(cfg, warnings.getvalue())
    with record.watching_ranks() if record else contextlib.nullcontext():
        launch(cfg, functools.partial(run, main, record=record), **kwargs)


def launch(cfg: DictConfig, main: _Main, **kwargs: Any) -> None:
    """Run `main(cfg)` on every rank that this process is responsible for."""
    options, settings = cfg.distributed_training, LaunchSettings.read(cfg)
    if not (settings.uses_cuda or cfg.common.tpu) and options.distributed_backend == "nccl":
        options.distributed_backend = "gloo"
    by_torchrun = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= set(os.environ)
    is_local = not (options.distributed_init_method or by_torchrun or options.distributed_port > 0)
    if is_local:
        slurm.warn_if_tasks_stay_apart()
    if cfg.common.tpu or (is_local and options.distributed_world_size == 1):
        _run_here(cfg, settings, main, kwargs)
        return

    with tempfile.TemporaryDirectory(prefix="fsdp-mt-") as scratch:
        cpu_ranks = None
        is_placed = options.distributed_init_method or by_torchrun
        if not is_placed and (settings.pipeline or not options.pipeline_model_parallel):
            if not is_local and slurm.is_in_job():
                cpu_ranks = slurm.join_job(options, settings.uses_cuda)
            elif options.distributed_world_size > 1:
                _meet_on_this_machine(options, settings.uses_cuda, Path(scratch))
        if settings.pipeline:
            _infer_init_method_of_pipelines(cfg)
        else:
            stock.infer_init_method(options)
        cause = Path(scratch, "cause")
        if options.distributed_init_method and not options.distributed_no_spawn:
            kwargs["cause_file"] = cause
            # It warns that it ends the other ranks, which only buries the cause.
            logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
        try:
            if "cause_file" in kwargs:
                _spawn_ranks(cfg, settings, main, kwargs, cpu_ranks)
            else:
                _run_here(cfg, settings, main, kwargs)
        except ProcessException as error:
            killer = getattr(error, "signal_name", None)
            if cause.exists() and killer != "SIGKILL":
                raise SystemExit(cause.read_text(encoding="utf-8")) from None
            signals.exit_if_interrupted()  # before the ranks were ready to catch it
            if getattr(error, "exit_code", None) == signals.INTERRUPTED:
                raise SystemExit(signals.INTERRUPTED) from None
            if killer is None:
                raise
            hint = " The system does that when memory runs out." if killer == "SIGKILL" else ""
            if killer == "SIGABRT" and settings.uses_cuda:
                hint = " NCCL does that when a rank waits longer than --fsdp-timeout."
            raise TrainingError(f"Rank {error.error_index} was ended by {killer}.{hint}") from error


def _run_here(
    cfg: DictConfig, settings: LaunchSettings, main: _Main, kwargs: dict[str, Any]
) -> None:
    if settings.pipeline and cfg.distributed_training.distributed_init_method is None:
        main(cfg, **kwargs)  # all that fairseq would do, but for checking a pipeline of its own
    else:
        _stock_call_main(cfg, main, **kwargs)
    signals.exit_if_interrupted()


def _infer_init_method_of_pipelines(cfg: DictConfig) -> None:
    """Our pipelines' ranks meet as any others do. fairseq's way for its own needs a balance."""
    plain = config_with(cfg, {"distributed_training.pipeline_model_parallel": False})
    before = as_dict(plain.distributed_training)
    stock.infer_init_method(plain.distributed_training)
    for key, value in as_dict(plain.distributed_training).items():
        if value != before.get(key):
            set_option(cfg.distributed_training, key, value)


def _meet_on_this_machine(options: DictConfig, on_gpu: bool, scratch: Path) -> None:
    if on_gpu and options.distributed_world_size > torch.cuda.device_count():
        raise OptionError(
            f"--distributed-world-size is {options.distributed_world_size}, but this machine has "
            f"{torch.cuda.device_count()} GPUs. Lower it, add --cpu, or launch with torchrun."
        )
    if options.distributed_no_spawn:
        raise OptionError("--distributed-no-spawn needs a launcher, such as torchrun. Drop it.")
    options.distributed_init_method = (scratch / "store").as_uri()  # a file can't be a busy port
    stay_on_loopback()


def _spawn_ranks(
    cfg: DictConfig,
    settings: LaunchSettings,
    main: _Main,
    kwargs: dict[str, Any],
    cpu_ranks: int | None,
) -> None:
    """`cpu_ranks` is this machine's share of them, if a scheduler has set it."""
    options = cfg.distributed_training
    count = options.distributed_world_size
    if settings.uses_cuda:
        pipeline = settings.pipeline
        room = _count_pipelines(options, pipeline) if pipeline else torch.cuda.device_count()
        count = min(options.distributed_world_size, room)
    elif cpu_ranks:
        count = cpu_ranks
    elif options.nprocs_per_node > 1 and not torch.cuda.is_available():  # else it counts GPUs
        count = min(count, options.nprocs_per_node)
    kwargs["start_rank"], options.distributed_rank = options.distributed_rank, None
    if not settings.uses_cuda:
        tune_malloc_of_children()
        if "OMP_NUM_THREADS" not in os.environ:
            kwargs["threads"] = max(1, torch.get_num_threads() // count)
    ranks: Any = torch.multiprocessing.spawn(distributed_main, (main, cfg, kwargs), count, False)

    def pass_on(number: int) -> None:
        for process in ranks.processes:
            if process.is_alive():
                # A terminal sends Ctrl-C to the ranks too, and they must not count it twice.
                os.kill(process.pid, signal.SIGTERM if number == signal.SIGINT else number)

    def abort() -> None:
        pass_on(signal.SIGKILL)
        sys.exit(signals.INTERRUPTED)

    with signals.handled_by(pass_on, abort):
        # When one fails, the others get SIGTERM, which they only note, and soon SIGKILL.
        while not ranks.join(grace_period=1):
            pass
    signals.exit_if_interrupted()


def _count_pipelines(given: DictConfig, pipeline: PipelineSettings) -> int:
    """Where fairseq spawns ranks on GPUs, its world size and first rank count GPUs.

    This makes them count pipelines in `given`, the `distributed_training` node, and returns the
    number of pipelines that this machine has room for.
    """
    width, size, gpus = pipeline.width, given.distributed_world_size, torch.cuda.device_count()
    if size % width or given.distributed_rank % width or (size > gpus and gpus % width):
        raise OptionError(
            f"Each pipeline takes {width} GPUs, which must divide --distributed-world-size "
            f"({size}), --distributed-rank ({given.distributed_rank}) and, on several machines, "
            f"the GPUs of each ({gpus}). Set the world size to the number of GPUs to use."
        )
    given.distributed_world_size //= width
    given.distributed_rank //= width
    return gpus // width
