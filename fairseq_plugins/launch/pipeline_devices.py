"""Shares a machine's GPUs among its pipelines."""

import torch
from omegaconf import DictConfig

from fairseq_plugins.config.pipeline_options import PipelineSettings
from fsdp_mt.errors import OptionError


def count_pipelines(given: DictConfig, pipeline: PipelineSettings) -> int:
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


def take_devices(pipeline: PipelineSettings, number: int, on_gpu: bool) -> int:
    """The `device_id` of the rank that runs this machine's n-th pipeline."""
    needed = (number + 1) * pipeline.width
    if on_gpu and needed > torch.cuda.device_count():
        raise OptionError(
            f"{number + 1} pipelines need {needed} GPUs, but this machine has "
            f"{torch.cuda.device_count()}. Start one process for each pipeline, not for each GPU."
        )
    return pipeline.home(number)
