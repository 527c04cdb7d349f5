"""The options of the model and the trainer that do nothing in some runs, in one table."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fairseq.dataclass.configs import FairseqConfig
from fairseq.models.transformer import TransformerConfig
from fairseq.optim.lr_scheduler import LR_SCHEDULER_REGISTRY
from omegaconf import DictConfig

from _fsdp_mt_hook.options import FsdpOptions
from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.config.model_options import complete_options, is_ours
from fairseq_plugins.config.modes import is_pipelined, is_sharded, uses_cuda
from fairseq_plugins.config.nodes import as_dict, flag, get_option


class Rule(NamedTuple):
    node: str
    names: str  # of the options, with spaces between them
    applies: Callable[[DictConfig], Any]  # asked only if one of them is off its default
    reason: str  # completes "... has no effect"
    is_refused: bool = False  # as the run would be another than was asked for
    has_flag: bool = True


def _always(cfg: DictConfig) -> bool:
    return True


def _model(cfg: DictConfig) -> Namespace:
    """The options of our model, by flat names. Another model may give them any meaning."""
    return Namespace(**flatten(as_dict(cfg.model) if is_ours(cfg.model) else {}))


def _is_off_in_common(name: str, cfg: DictConfig) -> bool:
    return not cfg.common[name]


def _lacks_ddp(cfg: DictConfig) -> bool:
    backend = str(cfg.distributed_training.ddp_backend)
    return is_pipelined(cfg) or backend not in ("c10d", "pytorch_ddp")


def _takes_no_rate_of_its_own(cfg: DictConfig) -> bool:
    scheduled = get_option(cfg.lr_scheduler, "lr") or cfg.optimization.lr
    name = get_option(cfg.lr_scheduler, "_name")
    # A user's own scheduler may keep the optimizer's rate too.
    is_stock = getattr(LR_SCHEDULER_REGISTRY.get(name), "__module__", "").startswith("fairseq.")
    replaces_it = is_stock and name not in ("manual", "pass_through")
    return replaces_it and cfg.optimizer.lr not in (scheduled, cfg.optimization.lr)


def _has_two_input_widths(cfg: DictConfig) -> bool:
    if not isinstance(cfg.model, DictConfig):  # no flag sets it
        return False
    model = complete_options(cfg.model)
    return model["decoder_input_dim"] != model["decoder_embed_dim"]


def _exceeds_the_model(name: str, cfg: DictConfig) -> bool:
    """The flag sets the option in both nodes, and a recipe's key in one."""
    usual, limit = getattr(TransformerConfig, name), get_option(cfg.task, name)
    models = get_option(_model(cfg), name) or usual
    return is_ours(cfg.model) and limit != usual and limit > models


RULES = [
    # The precision.
    Rule(
        "common",
        "memory_efficient_fp16 memory_efficient_bf16",
        lambda cfg: not (cfg.common.fp16 or cfg.common.bf16),
        "in an fp32 run. Add precision=fp16 or precision=bf16.",
        is_refused=True,
    ),
    *(
        Rule(
            "distributed_training",
            name,
            functools.partial(_is_off_in_common, name),
            f"on the precision. Set common.{name}.",
            is_refused=True,
            has_flag=False,
        )
        for name in ("fp16", "memory_efficient_fp16")
    ),
    Rule(
        "common",
        "amp",
        lambda cfg: cfg.common.fp16 or cfg.common.bf16,
        "on a model that is cast to 16 bits. Drop it, or drop --fp16 and --bf16.",
        is_refused=True,
    ),
    Rule(
        "common",
        "amp",
        lambda cfg: not (uses_cuda(cfg) or cfg.common.fp16 or cfg.common.bf16),
        "on a CPU, where the run stays in fp32. For 16 bits, use --bf16.",
    ),
    Rule(
        "common",
        "fp16_scale_window fp16_scale_tolerance threshold_loss_scale",
        lambda cfg: not cfg.common.fp16,
        "without --fp16.",
    ),
    Rule(
        "common",
        "fp16_init_scale min_loss_scale",
        lambda cfg: not (cfg.common.fp16 or cfg.common.amp),
        "without --fp16 or --amp.",
    ),
    Rule(
        "common",
        "amp_batch_retries amp_init_scale amp_scale_window",
        lambda cfg: not cfg.common.amp,
        "without --amp.",
    ),
    Rule(
        "common",
        "amp_init_scale amp_scale_window",
        lambda cfg: cfg.common.amp,
        "of the kind that it names. fairseq takes the first scale from --fp16-init-scale, and with "
        "--amp-scale-window, it takes the window from --amp-init-scale.",
    ),
    # The ranks.
    Rule(
        "distributed_training",
        "no_reshard_after_forward fp32_reduce_scatter use_sharded_state "
        "not_fsdp_flatten_parameters",
        lambda cfg: not is_sharded(cfg),
        "without --ddp-backend fully_sharded.",
    ),
    Rule("fsdp", "trace", lambda cfg: not is_sharded(cfg), "without --ddp-backend fully_sharded."),
    Rule(
        "fsdp",
        "keep_on_device",
        lambda cfg: (
            cfg.fsdp.keep_on_device == "shards" and not cfg.distributed_training.cpu_offload
        ),
        "with `shards` but no --cpu-offload, as the shards never leave the device.",
    ),
    Rule(
        "distributed_training",
        "bucket_cap_mb ddp_comm_hook gradient_as_bucket_view",
        _lacks_ddp,
        "in a pipeline, or with another --ddp-backend than pytorch_ddp.",
    ),
    Rule(
        "distributed_training",
        "broadcast_buffers",
        lambda cfg: _lacks_ddp(cfg) and str(cfg.distributed_training.ddp_backend) != "slowmo",
        "in a pipeline, or with another --ddp-backend than pytorch_ddp. Ranks keep their own.",
    ),
    Rule(
        "distributed_training",
        "pipeline_balance pipeline_devices pipeline_chunks pipeline_checkpoint "
        "pipeline_encoder_balance pipeline_encoder_devices pipeline_decoder_balance "
        "pipeline_decoder_devices",
        lambda cfg: not cfg.distributed_training.pipeline_model_parallel,
        "without --pipeline-model-parallel.",
    ),
    Rule(
        "distributed_training",
        "slowmo_momentum slowmo_base_algorithm localsgd_frequency",
        lambda cfg: str(cfg.distributed_training.ddp_backend) != "slowmo",
        "without --ddp-backend slowmo.",
    ),
    Rule(
        "bmuf",
        "block_lr block_momentum global_sync_iter warmup_iterations use_nbm average_sync",
        lambda cfg: not cfg.optimization.use_bmuf,
        "without --use-bmuf.",
    ),
    Rule(
        "distributed_training",
        "distributed_num_procs",
        _always,
        "on the number of ranks, which --distributed-world-size sets.",
    ),
    Rule(
        "distributed_training",
        "device_id",
        lambda cfg: not (cfg.distributed_training.distributed_no_spawn or is_pipelined(cfg)),
        "without --distributed-no-spawn. To choose GPUs, set CUDA_VISIBLE_DEVICES.",
    ),
    Rule("distributed_training", "fast_stat_sync", _always, "now that each criterion decides it."),
    Rule("common", "all_gather_list_size", _always, "with the plugin, which needs no limit."),
    # The optimizer and the average.
    Rule(
        "optimizer",
        "lr",
        _takes_no_rate_of_its_own,
        "beside a scheduler, which sets the rate. Use optimization.lr.",
        is_refused=True,
        has_flag=False,
    ),
    Rule(
        "ema",
        "ema_decay ema_start_update ema_seed_model ema_update_freq ema_fp32",
        lambda cfg: not cfg.ema.store_ema,
        "without --store-ema.",
    ),
    # Checkpoints.
    Rule(
        "checkpoint",
        "finetune_from_model",
        lambda cfg: cfg.checkpoint.continue_once,
        "beside --continue-once, which also names the model to start from. Drop one of them.",
        is_refused=True,
    ),
    Rule(
        "checkpoint",
        "optimizer_overrides",
        lambda cfg: cfg.checkpoint.reset_optimizer,
        "with --reset-optimizer, as it changes only a restored optimizer.",
    ),
    Rule(
        "checkpoint",
        "keep_last_epochs",
        lambda cfg: cfg.checkpoint.no_epoch_checkpoints and cfg.checkpoint.keep_last_epochs > 0,
        "with --no-epoch-checkpoints. In a recipe, add checkpoint.no_epoch_checkpoints=false.",
    ),
    Rule(
        "checkpoint",
        "keep_interval_updates keep_interval_updates_pattern",
        lambda cfg: cfg.checkpoint.save_interval_updates <= 0,
        "without --save-interval-updates.",
    ),
    Rule(
        "checkpoint",
        "patience keep_best_checkpoints best_checkpoint_metric",
        lambda cfg: cfg.dataset.disable_validation,
        "with --disable-validation.",
    ),
    Rule(
        "lr_scheduler",
        "lr_shrink",
        lambda cfg: (
            cfg.dataset.disable_validation
            and get_option(cfg.lr_scheduler, "_name") == "reduce_lr_on_plateau"
        ),
        "with --disable-validation, so reduce_lr_on_plateau never lowers the rate.",
    ),
    Rule(
        "checkpoint",
        "checkpoint_shard_count",
        _always,
        "in training. For sharded checkpoints, use --use-sharded-state.",
    ),
    # The model.
    Rule(
        "model",
        "min_params_to_wrap",
        lambda cfg: _model(cfg).min_params_to_wrap > 0,
        "on fsdp_transformer, in which each layer is an FSDP unit.",
    ),
    Rule(
        "model",
        "adaptive_softmax_dropout adaptive_softmax_factor tie_adaptive_weights tie_adaptive_proj "
        "quant_noise_pq_block_size base_sublayers base_shuffle",
        _always,
        "on fsdp_transformer, which has no adaptive softmax, quantization noise or BASE layers.",
    ),
    Rule(
        "model",
        "encoder_learned_pos decoder_learned_pos",
        lambda cfg: get_option(_model(cfg), "no_token_positional_embeddings"),
        "with --no-token-positional-embeddings.",
    ),
    Rule(
        "model",
        "decoder_input_dim",
        _has_two_input_widths,
        "on the embeddings, whose width is model.decoder_embed_dim. Drop it.",
        is_refused=True,
        has_flag=False,
    ),
    *(
        Rule(
            "task",
            name,
            functools.partial(_exceeds_the_model, name),
            f"beyond the model's own limit. Raise model.{name} too.",
            has_flag=False,
        )
        for name in ("max_source_positions", "max_target_positions")
    ),
]


def idle_options(cfg: DictConfig, refused: bool) -> Iterator[str]:
    """A sentence on each of those that are refused, or else on each of the others."""
    for rule in RULES:
        if rule.is_refused != refused:
            continue
        node = _model(cfg) if rule.node == "model" else get_option(cfg, rule.node)
        for name in rule.names.split():
            if _is_set(rule.node, name, get_option(node, name)) and rule.applies(cfg):
                yield f"{_label(rule, name)} has no effect {rule.reason}"


def _is_set(node: str, name: str, value: Any) -> bool:
    default = _defaults(node).get(name)
    if value is None or value is False:
        return False
    return value != default and str(value) != str(default)  # a choice may be an enum or its name


@functools.cache
def _defaults(node: str) -> dict[str, Any]:
    kind = {"fsdp": FsdpOptions, "model": TransformerConfig}.get(node)
    return flatten(_field_defaults(kind or getattr(FairseqConfig, node)))


def _field_defaults(kind: Any) -> dict[str, Any]:
    """Empty for a node whose class depends on the run, such as the optimizer's."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: _field_defaults(field.default) or field.default for field in fields}


def _label(rule: Rule, name: str) -> str:
    key = f"{rule.node}.{name}"
    if not rule.has_flag:
        return key
    ours = {field.name: field.metadata["flag"] for field in dataclasses.fields(FsdpOptions)}
    return f"{ours[name] if rule.node == 'fsdp' else flag(name)} ({key})"
