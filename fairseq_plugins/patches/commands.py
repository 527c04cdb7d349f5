"""The start of fairseq's commands, and of a sharded model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from omegaconf import DictConfig

from fairseq_plugins.adapters.config_adapter import root_of
from fairseq_plugins.config.settings import ShardingSettings
from fairseq_plugins.launch import sweeps
from fairseq_plugins.launch.launcher import launch, launch_training
from fairseq_plugins.training.model_setup import sharding_layers
from fsdp_mt.errors import FsdpMtError, describe


def call_main(cfg: Any, main: Callable[..., Any], **kwargs: Any) -> None:
    """fairseq's starts ranks only on GPUs, and checks nothing before it does."""
    try:
        if _trains(main):
            with sweeps.as_hydras_job(cfg):
                launch_training(cfg, main, **kwargs)
        else:
            launch(cfg, main, **kwargs)
    except (FsdpMtError, FileNotFoundError, PermissionError) as error:
        raise SystemExit(describe(error)) from error


def _trains(main: Callable[..., Any]) -> bool:
    """Validation and decoding start here too. Only a training loop has a `Trainer` to build."""
    return "Trainer" in getattr(main, "__globals__", ())


def fsdp_enable_wrap(options: DictConfig) -> AbstractContextManager[None]:
    """fairseq's wraps with fairscale's own runtime. It gets the `distributed_training` node."""
    settings = ShardingSettings.read(root_of(options))
    return sharding_layers(settings, options.distributed_world_size)
