"""Puts a fairseq config to the planner, and its answer into fairseq's options."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from fairseq_plugins.config.model_options import complete_options, is_ours
from fairseq_plugins.config.modes import fsdp_options, is_sharded, uses_cuda
from fairseq_plugins.config.nodes import as_dict
from fairseq_plugins.finetuning.base_model import open_base
from fairseq_plugins.planning.run_from_config import FUSED_LOSS, describe_model, describe_run
from fsdp_mt.errors import OptionError
from fsdp_mt.planning import machine
from fsdp_mt.planning.memory_model import Memory, full_checkpoint, predict
from fsdp_mt.planning.run_description import USUAL_LENGTH, Model, Settings
from fsdp_mt.planning.settings_search import fastest

logger = logging.getLogger(__name__)

_GPUS_IN_A_MACHINE = 8
_RECOMPUTATION = ("model.checkpoint_activations", "fsdp.recompute_policy")


@dataclass(frozen=True)
class Plan:
    """A run, and the bytes that each of its ranks may have. None is no limit."""

    model: Model
    run: Settings
    device_limit: int | None
    host_limit: int | None
    neighbours: int  # the ranks that share rank 0's host, itself included
    saves_full: bool
    has_cpu_adam: bool
    batch_size: int | None  # in sentences

    def memory(self, run: Settings | None = None) -> Memory:
        return predict(self.model, run or self.run)

    def fits(self, run: Settings, extra_on_host: int = 0) -> bool:
        device, host = self.memory(run).totals
        needs = ((device, self.device_limit), (host + extra_on_host, self.host_limit))
        return all(limit is None or size <= limit for size, limit in needs)

    def saving(self, run: Settings) -> int:
        return full_checkpoint(self.model, run) if self.saves_full else 0

    def can_save(self, run: Settings) -> bool:
        return self.fits(run, self.saving(run) // self.neighbours)

    def fastest(self) -> Settings | None:
        return fastest(self.run, self.fits)

    def overrides(self, run: Settings) -> list[str]:
        """What turns the run into that one."""
        old, new = _options(self.run), _options(run)
        changed = {key: value for key, value in new.items() if value != old[key]}
        if changed.keys() & set(_RECOMPUTATION):  # each of them can switch it on
            changed |= {key: new[key] for key in _RECOMPUTATION}
        if self.batch_size and run.tokens != self.run.tokens:
            changed["dataset.batch_size"] = max(1, self.batch_size * run.tokens // self.run.tokens)
        if self.saves_full and not self.can_save(run):
            changed["distributed_training.use_sharded_state"] = True
        if self.has_cpu_adam and run.on_gpu and not run.offload:
            changed["optimizer"] = "adam"
        words = {"True": "true", "False": "false", "None": "null"}
        return [f"{key}={words.get(str(value), value)}" for key, value in changed.items()]


def make_plan(
    cfg: DictConfig,
    ranks: int | None = None,
    device_bytes: int | None = None,
    host_bytes: int | None = None,
    vocabulary: int | None = None,
    length: int = USUAL_LENGTH,
) -> Plan:
    """What isn't given comes from the config, its data and this machine."""
    distributed = cfg.distributed_training
    if not is_ours(cfg.model) or distributed.pipeline_model_parallel:
        raise OptionError("The planner knows only fsdp_transformer's sizes, without a pipeline.")
    if device_bytes and cfg.common.cpu:
        raise OptionError("CPU ranks have no device memory. Use --host-memory, or drop common.cpu.")
    on_gpu = bool(device_bytes) or uses_cuda(cfg)
    ranks = ranks or distributed.distributed_world_size
    neighbours = min(ranks, torch.cuda.device_count() or _GPUS_IN_A_MACHINE) if on_gpu else ranks
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", neighbours))
    if not device_bytes:  # the plan is for this machine
        host_bytes = host_bytes or machine.host_bytes() // neighbours
        device_bytes = torch.cuda.get_device_properties().total_memory if on_gpu else None
    options, task = complete_options(cfg.model), as_dict(cfg.task)
    if not vocabulary and task.get("data") in (None, "???"):
        vocabulary = _symbols_of_base(cfg)
    saves_full = not (cfg.checkpoint.no_save or (is_sharded(cfg) and distributed.use_sharded_state))
    return Plan(
        describe_model(options, vocabulary, task),
        describe_run(cfg, options, ranks, on_gpu, length),
        *(device_bytes, host_bytes, neighbours, saves_full),
        has_cpu_adam=as_dict(cfg.optimizer).get("_name") == "cpu_adam",
        batch_size=cfg.dataset.batch_size,
    )


def _symbols_of_base(cfg: DictConfig) -> int | None:
    """So that finetuning can be planned before its data is prepared."""
    model = as_dict(cfg.checkpoint).get("finetune_from_model")
    if model in (None, "???"):
        return None
    base = open_base(Path(str(model)), fsdp_options(cfg).trust_checkpoint)
    return len(base.task_state["target_symbols"])


def warn_if_too_large(cfg: DictConfig) -> None:
    try:
        plan = make_plan(cfg)
    except OptionError:  # not a run that the planner knows
        return
    if plan.can_save(plan.run) or fsdp_options(cfg).freeze:  # frozen weights need less
        return
    device, host = plan.memory().totals
    host += plan.saving(plan.run) // plan.neighbours
    places = (("GPU", device, plan.device_limit), ("host", host, plan.host_limit))
    shortfalls = [
        f"{size / 1e9:.1f} GB on the {place}, and has {limit / 1e9:.1f}"
        for place, size, limit in places
        if limit is not None and size > limit
    ]
    best = plan.fastest()
    logger.warning(
        "This run will probably run out of memory: each rank needs about %s. %s",
        "; and ".join(shortfalls),
        f"It should fit with {' '.join(plan.overrides(best))}" if best else "It needs more memory.",
    )


def _options(run: Settings) -> dict[str, Any]:
    return {
        "distributed_training.ddp_backend": "fully_sharded" if run.sharded else None,
        "distributed_training.no_reshard_after_forward": not run.reshard,
        "distributed_training.cpu_offload": run.offload,
        "fsdp.keep_on_device": run.keeps,
        "model.checkpoint_activations": bool(run.policy),
        "fsdp.recompute_policy": None if run.policy == "all" else run.policy,
        "model.offload_activations": run.offload_activations,
        "criterion._name": FUSED_LOSS if run.fused_loss else None,
        "dataset.max_tokens": run.tokens,
        "optimization.update_freq": run.accumulation,
    }
