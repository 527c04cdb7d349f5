"""A run's settings: fairseq's config, read once into frozen, typed parts.

Each part of the plugin is handed the part that it needs. A field that has the name of one of
fairseq's options has its meaning too.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, cast

import torch
from omegaconf import DictConfig

from fairseq_plugins.config import modes
from fairseq_plugins.config.nodes import Node, get_option
from fairseq_plugins.config.pipeline_options import PipelineSettings, read_pipeline
from fsdp_mt.batching.shape import Shape, usual_shape
from fsdp_mt.sharding.tree import Keeps


@dataclass(frozen=True)
class LaunchSettings:
    """What starting the ranks needs, for training and for fairseq's other commands."""

    uses_cuda: bool
    timeout: float  # in seconds
    trusts_checkpoints: bool
    pipeline: PipelineSettings | None

    @classmethod
    def read(cls, cfg: DictConfig) -> "LaunchSettings":
        options = modes.fsdp_options(cfg)
        return cls(
            uses_cuda=modes.uses_cuda(cfg),
            timeout=options.timeout,
            trusts_checkpoints=options.trust_checkpoint,
            pipeline=read_pipeline(cfg) if modes.is_pipelined(cfg) else None,
        )


@dataclass(frozen=True)
class ModelSettings:
    """What is done to a model once it is built."""

    freeze: str | None  # a pattern for the parameters' names
    recompute_policy: str | None
    recompute_period: int  # every this many layers are recomputed
    compile_layers: bool
    trace: bool

    @classmethod
    def read(cls, cfg: DictConfig) -> "ModelSettings":
        options = modes.fsdp_options(cfg)
        policy = modes.RECOMPUTE_POLICY.fullmatch(options.recompute_policy or "all")
        return cls(
            freeze=options.freeze,
            recompute_policy=options.recompute_policy,
            recompute_period=int(policy["period"] or 1) if policy else 1,
            compile_layers=options.compile_layers,
            trace=options.trace,
        )


@dataclass(frozen=True)
class ShardingSettings:
    on_gpu: bool
    dtype: torch.dtype  # of the computation
    group_size: int | None  # None shards over all ranks
    offloads: bool
    keeps: Keeps
    reshards_after_forward: bool
    flattens: bool
    reduces_in_fp32: bool
    saves_shards: bool
    cuda_graph: bool

    @classmethod
    def read(cls, cfg: DictConfig) -> "ShardingSettings":
        options, distributed = modes.fsdp_options(cfg), cfg.distributed_training
        return cls(
            on_gpu=modes.uses_cuda(cfg),
            dtype=modes.compute_dtype(cfg),
            group_size=options.shard_group_size,
            offloads=distributed.cpu_offload,
            keeps=cast(Keeps, options.keep_on_device),
            reshards_after_forward=not distributed.no_reshard_after_forward,
            flattens=not distributed.not_fsdp_flatten_parameters,
            reduces_in_fp32=distributed.fp32_reduce_scatter,
            saves_shards=distributed.use_sharded_state,
            cuda_graph=options.cuda_graph,
        )


@dataclass(frozen=True)
class StepSettings:
    seed: int
    dtype: torch.dtype  # of the computation
    rows: Shape | None  # the usual shape of a micro-batch, if sentences share rows
    casts_on_host: bool  # a batch's floats, before they are uploaded
    clip_norm: float
    empty_cache_period: int
    deterministic: bool
    heartbeat_timeout: float | None  # in seconds

    @classmethod
    def read(cls, cfg: DictConfig) -> "StepSettings":
        options = modes.fsdp_options(cfg)
        width, heartbeat = options.row_width, cfg.distributed_training.heartbeat_timeout
        return cls(
            seed=cfg.common.seed,
            dtype=modes.compute_dtype(cfg),
            rows=usual_shape(cfg.dataset.max_tokens, width, modes.is_streamed(cfg))
            if width
            else None,
            casts_on_host=cfg.common.on_cpu_convert_precision,
            clip_norm=cfg.optimization.clip_norm,
            empty_cache_period=cfg.common.empty_cache_freq,
            deterministic=options.deterministic,
            heartbeat_timeout=heartbeat if heartbeat > 0 else None,
        )


@dataclass(frozen=True)
class EmaSettings:
    ema_decay: float
    ema_start_update: int
    ema_update_freq: int
    ema_seed_model: str | None
    ema_fp32: bool

    @classmethod
    def read(cls, node: Node) -> "EmaSettings":
        return cls(**_options_of(cls, node))


@dataclass(frozen=True)
class DataSettings:
    max_tokens: int | None
    batch_size: int | None
    required_batch_size_multiple: int
    update_freq: tuple[int, ...]  # by epoch
    skip_remainder_batch: bool
    fix_batches_to_gpus: bool
    num_workers: int
    data_buffer_size: int

    @classmethod
    def read(cls, cfg: DictConfig) -> "DataSettings":
        return cls(
            max_tokens=cfg.dataset.max_tokens,
            batch_size=cfg.dataset.batch_size,
            required_batch_size_multiple=cfg.dataset.required_batch_size_multiple,
            update_freq=tuple(cfg.optimization.update_freq),
            skip_remainder_batch=cfg.optimization.skip_remainder_batch,
            fix_batches_to_gpus=cfg.distributed_training.fix_batches_to_gpus,
            num_workers=cfg.dataset.num_workers,
            data_buffer_size=cfg.dataset.data_buffer_size,
        )


@dataclass(frozen=True)
class ValidationSettings:
    subsets: tuple[str, ...]
    max_tokens: int | None
    batch_size: int | None

    @classmethod
    def read(cls, dataset: DictConfig) -> "ValidationSettings":
        # These two are text if they come straight from fairseq's flags.
        limits = (dataset.max_tokens_valid, dataset.batch_size_valid)
        max_tokens, batch_size = (int(limit) if limit else None for limit in limits)
        return cls(tuple(dataset.valid_subset.split(",")), max_tokens, batch_size)


@dataclass(frozen=True)
class CheckpointSettings:
    """fairseq's `checkpoint` node."""

    save_dir: str
    checkpoint_suffix: str | None
    write_checkpoints_asynchronously: bool

    # Where a run starts from.
    restore_file: str
    continue_once: str | None
    finetune_from_model: str | None
    reset_optimizer: bool
    reset_lr_scheduler: bool
    reset_meters: bool
    reset_dataloader: bool
    optimizer_overrides: str

    # When it saves, and what it keeps.
    no_save: bool
    no_epoch_checkpoints: bool
    no_last_checkpoints: bool
    no_save_optimizer_state: bool
    save_interval: int
    save_interval_updates: int
    keep_interval_updates: int
    keep_interval_updates_pattern: int
    keep_last_epochs: int
    keep_best_checkpoints: int
    best_checkpoint_metric: str
    maximize_best_checkpoint_metric: bool

    @classmethod
    def read(cls, node: Node) -> "CheckpointSettings":
        return cls(**_options_of(cls, node))


@dataclass(frozen=True)
class RunSettings:
    """All settings of a training run. A part that is None is switched off."""

    launch: LaunchSettings
    model: ModelSettings
    sharding: ShardingSettings | None
    step: StepSettings
    ema: EmaSettings | None
    data: DataSettings
    validation: ValidationSettings | None
    checkpoints: CheckpointSettings
    optimizer: str | None
    criterion: str | None

    @classmethod
    def read(cls, cfg: DictConfig) -> "RunSettings":
        """The config must have passed its checks."""
        validates = not cfg.dataset.disable_validation
        return cls(
            launch=LaunchSettings.read(cfg),
            model=ModelSettings.read(cfg),
            sharding=ShardingSettings.read(cfg) if modes.is_sharded(cfg) else None,
            step=StepSettings.read(cfg),
            ema=EmaSettings.read(cfg.ema) if cfg.ema.store_ema else None,
            data=DataSettings.read(cfg),
            validation=ValidationSettings.read(cfg.dataset) if validates else None,
            checkpoints=CheckpointSettings.read(cfg.checkpoint),
            optimizer=get_option(cfg.optimizer, "_name"),
            criterion=get_option(cfg.criterion, "_name"),
        )


def _options_of(settings: Any, node: Node) -> dict[str, Any]:
    return {field.name: get_option(node, field.name) for field in dataclasses.fields(settings)}
