"""Which way of training a config asks for. A run that has started asks its settings instead."""

import re

import torch
from omegaconf import DictConfig

from _fsdp_mt_hook.options import FsdpOptions
from fairseq_plugins.config.model_options import is_ours
from fairseq_plugins.config.nodes import get_option

RECOMPUTE_POLICY = re.compile(r"all|selective|every:(?P<period>[1-9][0-9]*)")

_USUAL_ROW_WIDTH = 128  # attention is then under 3% of Transformer-big's arithmetic


def fsdp_options(cfg: DictConfig) -> FsdpOptions:
    """The `fsdp` node, with the values that other options imply."""
    options = FsdpOptions(**(cfg.get("fsdp") or {}))
    if options.cuda_graph or options.compile_layers:
        options.row_width = options.row_width or _USUAL_ROW_WIDTH
    if options.cuda_graph and options.keep_on_device == "none":
        options.keep_on_device = "whole"
    return options


def uses_cuda(cfg: DictConfig) -> bool:
    return torch.cuda.is_available() and not cfg.common.cpu


def compute_dtype(cfg: DictConfig) -> torch.dtype:
    if cfg.common.fp16:
        return torch.float16
    return torch.bfloat16 if cfg.common.bf16 else torch.float32


def is_streamed(cfg: DictConfig) -> bool:
    return bool(get_option(cfg.task, "loader") == "stream")


def is_sharded(cfg: DictConfig) -> bool:
    return str(cfg.distributed_training.ddp_backend) == "fully_sharded"


def is_pipelined(cfg: DictConfig) -> bool:
    """Whether this is a pipeline of ours. Another architecture must bring its own."""
    return cfg.distributed_training.pipeline_model_parallel and is_ours(cfg.model)


def stock_only_feature(cfg: DictConfig) -> str | None:
    """The flag, if any, of a way of training that only fairseq's own trainer knows."""
    distributed = cfg.distributed_training
    features = {
        "--tpu": cfg.common.tpu,
        "--amp": cfg.common.amp,
        "--use-bmuf": cfg.optimization.use_bmuf,
        "--zero-sharding": str(distributed.zero_sharding) != "none",
        "--ddp-backend slowmo": str(distributed.ddp_backend) == "slowmo",
        "--pipeline-model-parallel": distributed.pipeline_model_parallel and not is_pipelined(cfg),
        "--model-parallel-size": cfg.common.model_parallel_size > 1,
        "--quantization-config-path": cfg.common.quantization_config_path,
        "--base-layers": get_option(cfg.model, "base_layers"),
    }
    return next((name for name, is_on in features.items() if is_on), None)
