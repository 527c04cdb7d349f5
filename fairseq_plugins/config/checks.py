"""Checks a training run's options and files once, before any rank starts."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from omegaconf import DictConfig, open_dict

from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.checkpoints.stock_shards import has_stock_shards
from fairseq_plugins.config.pipeline_options import is_pipelined, pipeline_problems
from fairseq_plugins.finetuning.configuring import take_architecture, take_task
from fairseq_plugins.models.architectures import complete_options, is_ours
from fairseq_plugins.tasks.task_options import flag
from fairseq_plugins.training.model_setup import fsdp_options, policy_problem
from fairseq_plugins.training.persistence.start import named_source
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fairseq_plugins.training.uploading import ROWS_NEED_OUR_MODEL
from fsdp_mt.corpus.folder import binarized_pairs
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding.tree import Keeps

_MULTILINGUAL_TASKS = ("fsdp_translation", "translation_multi_simple_epoch")


def stock_only_feature(cfg: Any) -> str | None:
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
        "--base-layers": _get(cfg.model, "base_layers"),
    }
    return next((name for name, is_on in features.items() if is_on), None)


def is_sharded(cfg: Any) -> bool:
    return str(cfg.distributed_training.ddp_backend) == "fully_sharded"


def check_run(cfg: Any) -> None:
    """Raise an error that lists every problem, or else set the options that others imply."""
    take_architecture(cfg)
    checks = (_basics, _savers, _pipeline, _fsdp_options, step_problems, _checkpoints, _files)
    if problems := [problem for check in checks for problem in check(cfg)]:
        raise OptionError("\n".join(problems))

    take_task(cfg, stock_only_feature(cfg))
    if fsdp_options(cfg).recompute_policy:
        _set(cfg.model, "checkpoint_activations", True)


def _basics(cfg: Any) -> Iterator[str]:
    if cfg.optimizer is None:
        yield "No optimizer is chosen. Add --optimizer adam or --optimizer cpu_adam."
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        yield "The batch size is not set. Add --max-tokens or --batch-size."
    scores = _get(cfg.task, "_name") == "fsdp_translation" and _get(cfg.task, "eval_bleu")
    if scores and (feature := stock_only_feature(cfg)):
        yield f"--eval-bleu can't be combined with {feature}. Drop one of them."
    if cfg.common.fp16 and cfg.common.bf16:
        yield "--fp16 and --bf16 exclude each other. Keep one."
    if cfg.distributed_training.distributed_world_size < 1:
        yield "--distributed-world-size must be at least 1."
    if min(cfg.optimization.update_freq, default=0) < 1:
        yield "--update-freq must be at least 1."


def _savers(cfg: Any) -> Iterator[str]:
    distributed = cfg.distributed_training
    no_masters = cfg.common.memory_efficient_fp16 or cfg.common.memory_efficient_bf16
    if distributed.cpu_offload and not is_sharded(cfg):
        yield "--cpu-offload moves FSDP's shards, so it needs --ddp-backend fully_sharded."
    if _get(cfg.optimizer, "_name") == "cpu_adam":
        if _get(cfg.optimizer, "fp16_adam_stats"):
            yield (
                "--fp16-adam-stats would round Adam's moments and so change the result, and "
                "cpu_adam's kernel takes only fp32 moments beside fp32 weights. Drop the flag."
            )
        if uses_cuda(cfg) and is_pipelined(cfg):
            yield "cpu_adam steps weights on the host, not on a pipeline's GPUs. Use adam."
        elif uses_cuda(cfg) and not distributed.cpu_offload:
            yield "cpu_adam steps weights on the host. Add --cpu-offload, or use --optimizer adam."
    if no_masters and (is_sharded(cfg) or _get(cfg.optimizer, "_name") == "cpu_adam"):
        yield (
            "--memory-efficient-fp16 and -bf16 give up the fp32 weights, which changes the result. "
            "Use --fp16 or --bf16, with --cpu-offload to take those weights off the GPU."
        )
    if not is_sharded(cfg):
        return
    if feature := stock_only_feature(cfg):
        yield f"{feature} can't be combined with --ddp-backend fully_sharded. Drop one of them."


def _pipeline(cfg: Any) -> Iterator[str]:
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


def _fsdp_options(cfg: Any) -> Iterator[str]:
    options = fsdp_options(cfg)
    if problem := policy_problem(options.recompute_policy):
        yield problem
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


def step_problems(cfg: Any) -> Iterator[str]:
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


def _checkpoints(cfg: Any) -> Iterator[str]:
    saving = cfg.checkpoint
    if source := named_source(saving):
        option, path = source
        if not (path.is_file() or has_stock_shards(path)):
            yield f"{flag(option)} {path} does not exist. Check the path."
    elif feature := stock_only_feature(cfg):
        own = SaveDir(saving)
        if own.checkpoints() and own.last not in own.checkpoints():
            yield f"{own.last} is missing, so {feature} would start afresh. Add --restore-file."
    resets = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")
    clashing = [flag(name) for name in resets if saving[name]]
    clashing += ["--restore-file"] * (saving.restore_file != "checkpoint_last.pt")
    if saving.finetune_from_model and clashing:
        yield f"--finetune-from-model resets all but the weights by itself. Drop {clashing[0]}."
    folder = Path(saving.save_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        yield f"--save-dir {saving.save_dir} is a file, or lies in one. Name a folder."
    elif not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        yield f"Can't save checkpoints, as {nearest} is read-only. Choose another --save-dir."


def _files(cfg: Any) -> Iterator[str]:
    names = ("lang_dict", "source_dict", "target_dict", "fixed_dictionary")
    for name in (*names, "sampling_weights_from_file"):
        if (path := _get(cfg.task, name)) and not os.path.isfile(path):
            yield f"{flag(name)} {path} does not exist. Check the path."
    if _get(cfg.task, "_name") in _MULTILINGUAL_TASKS:
        yield from _multilingual_data(cfg)


def _multilingual_data(cfg: Any) -> Iterator[str]:
    data = _get(cfg.task, "data")
    if not data:
        yield "No data folder is given. Add task.data=DIR, with a folder from `fsdp-mt prepare`."
        return
    if os.path.isfile(data):  # it lists the folders
        return
    folders = [Path(folder) for folder in data.split(os.pathsep)]
    if missing := [str(folder) for folder in folders if not folder.is_dir()]:
        yield f"The data folder {missing[0]} does not exist. Make it with `fsdp-mt prepare`."
        return

    def directions(split: str, within: list[Path]) -> set[str]:
        pairs = [pair for folder in within for pair in binarized_pairs(folder, split)]
        return {str(pair) for pair in pairs} | {str(pair.reversed()) for pair in pairs}

    wanted = _get(cfg.task, "lang_pairs") or directions(cfg.dataset.train_subset, folders)
    if isinstance(wanted, str):
        wanted = [] if os.path.isfile(wanted) else [pair.strip() for pair in wanted.split(",")]
    splits = dict.fromkeys(cfg.dataset.valid_subset.split(","), folders[:1])
    for split, within in ({cfg.dataset.train_subset: folders} | splits).items():
        if absent := sorted(set(wanted) - directions(split, within)):
            yield (
                f"{data} has no {split} data for {', '.join(absent)}. Prepare it, or leave those "
                "out of --lang-pairs."
            )


def _get(node: Any, key: str) -> Any:
    """A component's option. Its config is a Namespace, a Hydra node or None."""
    if isinstance(node, DictConfig):
        return node[key] if key in node else None  # noqa: SIM401 (get raises on "???")
    return getattr(node, key, None)


def _set(node: Any, key: str, value: Any) -> None:
    if isinstance(node, DictConfig):
        with open_dict(node):
            node[key] = value
    else:
        setattr(node, key, value)
