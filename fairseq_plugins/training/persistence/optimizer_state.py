"""The state of a trainer's optimizer, loss scaler and scheduler, in a form that fits any layout."""

from typing import TYPE_CHECKING, Any

import torch
from fairseq.optim import FP16Optimizer

from fairseq_plugins.checkpoints.stock_state import is_named, named_optimizer_state
from fairseq_plugins.checkpoints.stored_config import stored_options
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import read_all
from fsdp_mt.sharding.named_optimizer_state import name_state, shard_state, split_among
from fsdp_mt.sharding.shard_layout import Layout

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer

# Each of these computes what the stock one does, so either may continue the other's run.
_STOCK_TWIN = {
    "cpu_adam": "adam",
    "fused_label_smoothed_cross_entropy": "label_smoothed_cross_entropy",
}

# What fairseq doesn't save of its loss scaler, and of the scheduler `reduce_lr_on_plateau`.
_COUNTERS = {
    "scaler": ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale"),
    "plateau": ("num_bad_epochs", "cooldown_counter"),
}


def masters(trainer: "Trainer") -> dict[str, torch.Tensor]:
    """The fp32 weights, by first name, that an unsharded 16-bit run keeps in its optimizer."""
    layout = _layout(trainer)
    if not isinstance(trainer.optimizer, FP16Optimizer):
        return {}
    found: dict[str, torch.Tensor] = {}
    for param in trainer.optimizer.params:
        if entries := layout.entries_of(param):
            found |= split_among(param.detach(), entries)
    return found


def capture(trainer: "Trainer", gather: bool) -> dict[str, Any]:
    layout, optimizer = _layout(trainer), trainer.optimizer
    state = name_state(layout, optimizer, gather) if _can_name(trainer) else optimizer.state_dict()
    counters = {
        name: {key: getattr(owner, key) for key in _COUNTERS[name]}
        for name, owner in _counting(trainer).items()
    }
    return state | {"counters": counters} if counters else state


def restore(
    trainer: "Trainer",
    state: dict[str, Any],
    reset_lr_scheduler: bool,
    overrides: dict[str, Any] | None,
) -> None:
    for part in ("optimizer", "criterion"):
        options, now = stored_options(state, part), trainer.cfg[part]._name
        then = options.get("_name") or options.get(part, now)
        if _STOCK_TWIN.get(then, then) != _STOCK_TWIN.get(now, now):
            raise CheckpointError(f"It was trained with --{part} {then}, not {now}.")

    saved = state["last_optimizer_state"]
    if _can_name(trainer):
        layout = _layout(trainer)
        named = named_optimizer_state(state, [entry.name for entry in layout.trained()])
        local = shard_state(layout, named, list(trainer.optimizer.params))
    elif is_named(saved):
        raise CheckpointError("This run's optimizer steps more than the model's parameters.")
    else:
        local = read_all(saved)
    counters = local.pop("counters", {})
    if "param_groups" in local and "state" in local:
        _adapt_groups(local, trainer.optimizer.param_groups)
    try:
        trainer.optimizer.load_state_dict(local, overrides)
    except ValueError as error:
        raise CheckpointError(f"The optimizer's state doesn't fit: {error}.") from error

    history = state["optimizer_history"][-1]
    if reset_lr_scheduler:
        counters.pop("plateau", None)
    else:
        trainer.lr_scheduler.load_state_dict(history["lr_scheduler_state"])
    for name, owner in _counting(trainer).items():
        vars(owner).update(
            {key: counters[name][key] for key in _COUNTERS[name] if name in counters}
        )
    trainer.set_num_updates(history["num_updates"])


def _adapt_groups(saved: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """apex's Adam has options of its own, and counts steps by group and not by parameter."""
    for group, live in zip(saved["param_groups"], groups, strict=False):
        states = [saved["state"][number] for number in group["params"] if number in saved["state"]]
        if "bias_correction" in group and "step" in group:
            step = group.pop("step")
            for state in states:
                state["step"] = step
        if "bias_correction" in live:
            group["step"] = max((int(state.get("step", 0)) for state in states), default=0)
        group.update({key: value for key, value in live.items() if key not in group})


def _layout(trainer: "Trainer") -> Layout:
    """The model's layout, which also knows the fp32 copies that fairseq's fp16 optimizer steps."""
    layout, optimizer = trainer.layout, trainer.optimizer
    if isinstance(optimizer, FP16Optimizer):
        copies, originals = list(optimizer.params), optimizer.fp16_params
        if not optimizer.has_flat_params:
            for copy, original in zip(copies, originals, strict=True):
                layout.add_copy(copy, [original])
        elif all(map(layout.entries_of, originals)):
            layout.add_copy(copies[0], originals)
    return layout


def _can_name(trainer: "Trainer") -> bool:
    """False for a composite optimizer, and for one that also steps a criterion's parameters."""
    is_plain = "param_groups" in trainer.optimizer.state_dict()
    return is_plain and all(map(_layout(trainer).entries_of, trainer.optimizer.params))


def _counting(trainer: "Trainer") -> dict[str, Any]:
    owners = {
        "scaler": getattr(trainer.optimizer, "scaler", None),
        "plateau": getattr(trainer.lr_scheduler, "lr_scheduler", None),
    }
    return {name: owner for name, owner in owners.items() if hasattr(owner, _COUNTERS[name][0])}
