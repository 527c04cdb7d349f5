"""Finds the options of a training run that are wrong, or that can't be combined."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from fairseq.tasks import TASK_REGISTRY
from omegaconf import DictConfig

from fairseq_plugins.config.model_options import ROWS_NEED_OUR_MODEL, complete_options, is_ours
from fairseq_plugins.config.modes import (
    RECOMPUTE_POLICY,
    fsdp_options,
    is_pipelined,
    is_sharded,
    stock_only_feature,
    uses_cuda,
)
from fairseq_plugins.config.nodes import flag, get_option
from fairseq_plugins.config.pipeline_options import pipeline_problems
from fsdp_mt.sharding.tree import Keeps

# Their steps call parts of the model, which ranks may do in different orders.
_CALL_PARTS = ("multilingual_translation", "semisupervised_translation", "online_backtranslation")


def option_problems(cfg: DictConfig) -> Iterator[str]:
    """A sentence on each."""
    for check in (_basics, _savers, _pipeline, policy_problems, _fsdp_options, step_problems):
        yield from check(cfg)


def _basics(cfg: DictConfig) -> Iterator[str]:
    if cfg.optimizer is None:
        yield "No optimizer is chosen. Add --optimizer adam or --optimizer cpu_adam."
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        yield "The batch size is not set. Add --max-tokens or --batch-size."
    scores = get_option(cfg.task, "_name") == "fsdp_translation" and get_option(
        cfg.task, "eval_bleu"
    )
    if scores and (feature := stock_only_feature(cfg)):
        yield f"--eval-bleu can't be combined with {feature}. Drop one of them."
    if cfg.common.fp16 and cfg.common.bf16:
        yield "--fp16 and --bf16 exclude each other. Keep one."
    if cfg.distributed_training.distributed_world_size < 1:
        yield "--distributed-world-size must be at least 1."
    if min(cfg.optimization.update_freq, default=0) < 1:
        yield "--update-freq must be at least 1."


def _savers(cfg: DictConfig) -> Iterator[str]:
    distributed = cfg.distributed_training
    no_masters = cfg.common.memory_efficient_fp16 or cfg.common.memory_efficient_bf16
    if distributed.cpu_offload and not is_sharded(cfg):
        yield "--cpu-offload moves FSDP's shards, so it needs --ddp-backend fully_sharded."
    if get_option(cfg.optimizer, "_name") == "cpu_adam":
        if get_option(cfg.optimizer, "fp16_adam_stats"):
            yield (
                "--fp16-adam-stats would round Adam's moments and so change the result, and "
                "cpu_adam's kernel takes only fp32 moments beside fp32 weights. Drop the flag."
            )
        if uses_cuda(cfg) and is_pipelined(cfg):
            yield "cpu_adam steps weights on the host, not on a pipeline's GPUs. Use adam."
        elif uses_cuda(cfg) and not distributed.cpu_offload:
            yield "cpu_adam steps weights on the host. Add --cpu-offload, or use --optimizer adam."
    if no_masters and (is_sharded(cfg) or get_option(cfg.optimizer, "_name") == "cpu_adam"):
        yield (
            "--memory-efficient-fp16 and -bf16 give up the fp32 weights, which changes the result. "
            "Use --fp16 or --bf16, with --cpu-offload to take those weights off the GPU."
        )
    if not is_sharded(cfg):
        return
    if feature := stock_only_feature(cfg):
        yield f"{feature} can't be combined with --ddp-backend fully_sharded. Drop one of them."
    task = get_option(cfg.task, "_name")
    step = getattr(TASK_REGISTRY.get(task), "train_step", None)
    if step in [TASK_REGISTRY[name].train_step for name in _CALL_PARTS]:
        yield (
            f"--task {task} calls parts of the model, but --ddp-backend fully_sharded gathers the "
            "weights only for a call of the whole. Use --ddp-backend legacy_ddp."
        )


def _pipeline(cfg: DictConfig) -> Iterator[str]:
    yield from pipeline_problems(cfg)
    if not is_pipelined(cfg):
        return
    if is_sharded(cfg):
        yield (
            "--pipeline-model-parallel can't be combined with --ddp-backend fully_sharded: FSDP "
            "would gather a layer for every micro-batch, from threads that keep no common order. "
            "Drop one of them. Several pipelines run data-parallel without it."
        )
    if feature := stock_only_feature(cfg):
        reason = "autocast doesn't reach the stages' threads. Use --bf16 or --fp16"
        if feature != "--amp":
            reason = "it needs fairseq's own trainer, which can't run this pipeline. Drop one"
        yield f"--pipeline-model-parallel can't be combined with {feature}: {reason}."


def policy_problems(cfg: DictConfig) -> Iterator[str]:
    policy = fsdp_options(cfg).recompute_policy
    if policy and not RECOMPUTE_POLICY.fullmatch(policy):
        yield f"--recompute-policy can't be {policy!r}. Use all, every:N or selective."


def _fsdp_options(cfg: DictConfig) -> Iterator[str]:
    options = fsdp_options(cfg)
    if options.timeout <= 0:
        yield f"--fsdp-timeout must be above 0 seconds, not {options.timeout}."
    if options.shard_group_size is not None:
        if options.shard_group_size < 1:
            yield f"--shard-group-size must be at least 1, not {options.shard_group_size}."
        if not is_sharded(cfg):
            yield "--shard-group-size groups FSDP's ranks, so it needs --ddp-backend fully_sharded."
    try:
        re.compile(options.freeze or "")
    except re.error as error:
        yield f"--freeze {options.freeze!r} is not a regular expression: {error}."
    if (options.freeze or options.recompute_policy) and (feature := stock_only_feature(cfg)):
        yield f"--freeze and --recompute-policy can't be combined with {feature}."


def step_problems(cfg: DictConfig) -> Iterator[str]:
    options = fsdp_options(cfg)
    static = {"--cuda-graph": options.cuda_graph, "--compile-layers": options.compile_layers}
    rows = next((name for name, is_on in static.items() if is_on), "--row-width")
    if options.row_width < 0:
        yield f"--row-width must be at least 1, or 0 for no rows, not {options.row_width}."
    if options.row_width > 0:
        if not is_ours(cfg.model):
            yield ROWS_NEED_OUR_MODEL.replace("--row-width", rows)
        if cfg.dataset.max_tokens is None:
            yield f"{rows} takes its number of rows from --max-tokens. Set that too."
    if feature := stock_only_feature(cfg):
        for name, is_on in {
            rows: options.row_width,
            "--deterministic": options.deterministic,
        }.items():
            if is_on:
                yield f"{name} can't be combined with {feature}. Drop one of them."
    keeps = options.keep_on_device
    if keeps not in get_args(Keeps):
        yield f"--keep-on-device can't be {keeps!r}. Use none, shards or whole."
    elif keeps != "none" and not is_sharded(cfg):
        name = "--cuda-graph" if options.cuda_graph else f"--keep-on-device {keeps}"
        yield f"{name} works on FSDP's units, so it needs --ddp-backend fully_sharded."
    if options.compile_layers and options.recompute_policy == "selective":
        yield (
            "--compile-layers hides the matmuls that --recompute-policy selective would keep. "
            "Use all or every:N."
        )
    if options.compile_layers and is_pipelined(cfg):
        yield "--compile-layers needs one shape, and a pipeline cuts its batches up. Drop one."
    if options.cuda_graph and is_ours(cfg.model):
        yield from _graph(keeps, complete_options(cfg.model))


def _graph(keeps: str, model: dict[str, Any]) -> Iterator[str]:
    if keeps == "shards":
        yield (
            "--cuda-graph can't capture collectives, so it needs --keep-on-device whole, and not "
            "shards. Drop one of them."
        )
    for name in ("encoder_layerdrop", "decoder_layerdrop"):
        if model.get(name):
            yield f"--cuda-graph replays the same layers each time, so it can't have {flag(name)}."
    if model.get("offload_activations"):
        yield (
            "--cuda-graph can't capture --offload-activations, which makes new host memory in "
            "every pass. Use --checkpoint-activations."
        )
