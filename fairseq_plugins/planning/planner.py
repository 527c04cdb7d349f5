"""Puts a fairseq config to the planner, and its answer into fairseq's options."""

import functools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fairseq_plugins.checkpoints.stored_config import as_dict
from fairseq_plugins.config.checks import is_sharded, step_problems
from fairseq_plugins.config.settings import half_dtype
from fairseq_plugins.models.architectures import complete_options, is_ours
from fairseq_plugins.training.model_setup import fsdp_options, policy_problem
from fairseq_plugins.training.strategies.sharded import uses_cuda
from fsdp_mt.devices import multiplies_natively
from fsdp_mt.errors import OptionError
from fsdp_mt.planning import machine
from fsdp_mt.planning.memory_model import Memory, full_checkpoint, predict
from fsdp_mt.planning.run_description import USUAL_LENGTH, Model, Settings, Stack
from fsdp_mt.planning.settings_search import fastest

logger = logging.getLogger(__name__)

_GPUS_IN_A_MACHINE = 8
_RECOMPUTATION = ("model.checkpoint_activations", "fsdp.recompute_policy")
_FUSED_LOSS = "fused_label_smoothed_cross_entropy"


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
    cfg: Any,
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
    options = complete_options(cfg.model)
    saves_full = not (cfg.checkpoint.no_save or (is_sharded(cfg) and distributed.use_sharded_state))
    return Plan(
        _model(options, vocabulary, as_dict(cfg.task)),
        _settings(cfg, options, ranks, on_gpu, length),
        *(device_bytes, host_bytes, neighbours, saves_full),
        has_cpu_adam=as_dict(cfg.optimizer).get("_name") == "cpu_adam",
        batch_size=cfg.dataset.batch_size,
    )


def warn_if_too_large(cfg: Any) -> None:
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


def _model(options: dict[str, Any], vocabulary: int | None, task: dict[str, Any]) -> Model:
    sources, targets = _dictionaries(task, "source_dict"), _dictionaries(task, "target_dict")
    count = functools.cache(_vocabulary)  # the two sides usually have the same files

    def stack(side: str, dictionaries: tuple[Path, ...], source_width: int) -> Stack:
        sizes = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads")
        layers, width, hidden, heads = (options[f"{side}_{size}"] for size in sizes)
        words = vocabulary or count(dictionaries)
        return Stack(layers, width, hidden, heads, words, source_width)

    encoder = stack("encoder", sources, 0)
    tied_output = options["share_decoder_input_output_embed"]
    drops_hidden = bool(options.get("activation_dropout") or options.get("relu_dropout"))
    return Model(
        encoder,
        stack("decoder", targets, encoder.width),
        tables=1 if options["share_all_embeddings"] else 2 if tied_output else 3,
        hidden_copies=1 + (str(options["activation_fn"]) != "relu" or drops_hidden),
        dictionaries=max(2, len(targets)),
    )


def _dictionaries(task: dict[str, Any], option: str) -> tuple[Path, ...]:
    """fairseq loads one for each language, unless an option names one for all."""
    named = task.get("fixed_dictionary") or task.get(option)
    folder = Path(str(task.get("data")).split(os.pathsep)[0])
    paths = [Path(named)] if named else folder.glob("dict.*.txt")
    return tuple(path for path in paths if path.is_file())


def _vocabulary(paths: tuple[Path, ...]) -> int:
    """Without the language tokens, which are few."""
    if not paths:
        raise OptionError("The vocabulary's size is unknown. Add task.data=DIR or --vocab-size N.")
    return 4 + max(paths, key=os.path.getsize).read_bytes().count(b"\n")


def _settings(cfg: Any, model: dict[str, Any], ranks: int, on_gpu: bool, length: int) -> Settings:
    distributed, dataset = cfg.distributed_training, cfg.dataset
    options = fsdp_options(cfg)
    policy, group = options.recompute_policy, options.shard_group_size
    if problem := policy_problem(policy) or next(step_problems(cfg), None):
        raise OptionError(problem)
    if group is not None and (group < 1 or ranks % group or not is_sharded(cfg)):
        raise OptionError(
            f"fsdp.shard_group_size is {group}, but it needs FSDP and must divide the number of "
            f"ranks, {ranks}. Change or drop it, or give --ranks."
        )
    sizes = [size for size in (dataset.max_tokens, (dataset.batch_size or 0) * length) if size]
    if not sizes:
        raise OptionError("The batch size is not set. Add dataset.max_tokens.")
    dtype = half_dtype(cfg) or torch.float
    recomputes = model["checkpoint_activations"] or model["offload_activations"]
    return Settings(
        ranks=ranks,
        on_gpu=on_gpu,
        tokens=min(sizes),
        length=length,
        accumulation=max(cfg.optimization.update_freq),
        itemsize=dtype.itemsize,
        sharded=is_sharded(cfg),
        reshard=not distributed.no_reshard_after_forward,
        offload=distributed.cpu_offload,
        policy=policy or ("all" if recomputes else None),
        offload_activations=model["offload_activations"],
        fused_loss=as_dict(cfg.criterion).get("_name") == _FUSED_LOSS,
        ema=cfg.ema.store_ema,
        widens=not multiplies_natively("cuda" if on_gpu else "cpu", dtype),
        shard_group_size=group,
        data_workers=_data_workers(dataset),
        keeps=options.keep_on_device,
        row_width=options.row_width,
        graphed=options.cuda_graph,
        compiled=options.compile_layers,
    )


def _data_workers(dataset: Any) -> int:
    """Each validation subset has its own, which stay until the next validation."""
    subsets = 0 if dataset.disable_validation else len(dataset.valid_subset.split(","))
    return dataset.num_workers * (1 + subsets)


def _options(run: Settings) -> dict[str, Any]:
    return {
        "distributed_training.ddp_backend": "fully_sharded" if run.sharded else None,
        "distributed_training.no_reshard_after_forward": not run.reshard,
        "distributed_training.cpu_offload": run.offload,
        "fsdp.keep_on_device": run.keeps,
        "model.checkpoint_activations": bool(run.policy),
        "fsdp.recompute_policy": None if run.policy == "all" else run.policy,
        "model.offload_activations": run.offload_activations,
        "criterion._name": _FUSED_LOSS if run.fused_loss else None,
        "dataset.max_tokens": run.tokens,
        "optimization.update_freq": run.accumulation,
    }
