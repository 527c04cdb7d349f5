"""The start of fairseq's commands, of a sharded model, and of an epoch's log."""

import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fairseq import utils
from fairseq.logging import progress_bar as stock_bars
from omegaconf import DictConfig

from fairseq_plugins.adapters.config_adapter import root_of
from fairseq_plugins.config.nodes import get_option
from fairseq_plugins.config.settings import ShardingSettings
from fairseq_plugins.launch import sweeps
from fairseq_plugins.launch.launcher import launch, launch_training
from fairseq_plugins.training.model_setup import sharding_layers
from fsdp_mt.errors import FsdpMtError, describe

_stock_progress_bar = stock_bars.progress_bar


def call_main(cfg: Any, main: Callable[..., Any], **kwargs: Any) -> None:
    """fairseq's starts ranks only on GPUs, and checks nothing before it does."""
    try:
        utils.import_user_module(cfg.common)  # the checks need its architectures and tasks
        if _trains(cfg, main):
            with sweeps.as_hydras_job(cfg):
                launch_training(cfg, main, **kwargs)
        else:
            launch(cfg, main, **kwargs)
    except (FsdpMtError, FileNotFoundError, PermissionError) as error:
        raise SystemExit(describe(error)) from error


def _trains(cfg: DictConfig, main: Callable[..., Any]) -> bool:
    """Validation and decoding start here too. They load the model that `--path` names."""
    spec = getattr(inspect.getmodule(main), "__spec__", None)
    if spec and spec.name == "fairseq_cli.train":
        return True
    has_model = get_option(get_option(cfg, "common_eval"), "path")
    return get_option(cfg, "optimizer") is not None and not has_model  # a user's own loop


def fsdp_enable_wrap(options: DictConfig) -> AbstractContextManager[None]:
    """fairseq's wraps with fairscale's own runtime. It gets the `distributed_training` node."""
    settings = ShardingSettings.read(root_of(options))
    return sharding_layers(settings, options.distributed_world_size)


def progress_bar(*args: Any, **kwargs: Any) -> Any:
    """fairseq's opens `--log-file` once more in each epoch, so epoch N writes each line N times."""
    opened = {getattr(handler, "baseFilename", None) for handler in stock_bars.logger.handlers}
    if (path := kwargs.get("log_file")) and os.path.abspath(path) in opened:
        del kwargs["log_file"]
    return _stock_progress_bar(*args, **kwargs)
