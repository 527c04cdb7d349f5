"""The state of a trainer's optimizer, loss scaler and scheduler, in a form that fits any layout."""

from typing import Any

from fairseq_plugins.adapters.optimizer_adapter import SCALER_COUNTERS
from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.checkpoints.stock_state import (
    is_named,
    named_optimizer_state,
    with_plain_moments,
)
from fairseq_plugins.finetuning.growth import added_symbols
from fairseq_plugins.finetuning.moments import grown_optimizer
from fairseq_plugins.training.trainer import Trainer
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import read_all
from fsdp_mt.sharding.named_optimizer_state import name_state, shard_state

# Each of these computes what the stock one does, so either may continue the other's run.
_STOCK_TWIN: dict[str | None, str] = {
    "cpu_adam": "adam",
    "fused_label_smoothed_cross_entropy": "label_smoothed_cross_entropy",
}

# What fairseq doesn't save of its loss scaler, and of the scheduler `reduce_lr_on_plateau`.
_COUNTERS = {
    "scaler": SCALER_COUNTERS,
    "plateau": ("num_bad_epochs", "cooldown_counter"),
}


def capture(trainer: Trainer, gather: bool) -> dict[str, Any]:
    layout, optimizer = trainer.strategy.optimizer_layout(), trainer.optimizer
    state = name_state(layout, optimizer, gather) if _can_name(trainer) else optimizer.state_dict()
    counters = {
        name: {key: getattr(owner, key) for key in _COUNTERS[name]}
        for name, owner in _counting(trainer).items()
    }
    return state | {"counters": counters} if counters else state


def restore(
    trainer: Trainer,
    checkpoint: Checkpoint,
    saved: dict[str, Any],
    reset_lr_scheduler: bool,
    overrides: dict[str, Any] | None,
) -> None:
    """`saved` is the checkpoint's optimizer state."""
    settings = trainer.settings
    for part, now in (("optimizer", settings.optimizer), ("criterion", settings.criterion)):
        options = checkpoint.options(part)
        then = options.get("_name") or options.get(part, now)
        if _STOCK_TWIN.get(then, then) != _STOCK_TWIN.get(now, now):
            raise CheckpointError(f"It was trained with --{part} {then}, not {now}.")

    task_state = trainer.task.state_dict()
    grows = bool(added_symbols(checkpoint, task_state))
    if _can_name(trainer):
        layout = trainer.strategy.optimizer_layout()
        named = named_optimizer_state(checkpoint.state, [each.name for each in layout.trained()])
        if not getattr(trainer.optimizer.optimizer, "use_fp16_stats", False):
            named = with_plain_moments(named)
        if grows:
            named = grown_optimizer(named, checkpoint, task_state)
        local = shard_state(layout, named, list(trainer.optimizer.params))
    elif is_named(saved):
        raise CheckpointError("This run's optimizer steps more than the model's parameters.")
    elif grows:
        raise CheckpointError("This optimizer's state can't grow by new languages or tags.")
    else:
        local = read_all(saved)
    counters = local.pop("counters", {})
    if "param_groups" in local and "state" in local:
        _adapt_groups(local, trainer.optimizer.param_groups)
    try:
        trainer.optimizer.load_state_dict(local, overrides)
    except ValueError as error:
        raise CheckpointError(f"The optimizer's state doesn't fit: {error}.") from error

    if reset_lr_scheduler:
        counters.pop("plateau", None)
    else:
        trainer.lr_scheduler.load_state_dict(checkpoint.scheduler_state)
    for name, owner in _counting(trainer).items():
        vars(owner).update(
            {key: counters[name][key] for key in _COUNTERS[name] if name in counters}
        )
    trainer.set_num_updates(checkpoint.num_updates)


def _adapt_groups(saved: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """apex's Adams have options of their own. FusedAdamV2 counts steps by group, and V1 doesn't.

    Each carries the other's count along unchanged, so the higher one is the one that has counted.
    """
    for group, live in zip(saved["param_groups"], groups, strict=False):
        states = [saved["state"][number] for number in group["params"] if number in saved["state"]]
        step = max((int(state.get("step", 0)) for state in states), default=0)
        if "bias_correction" in group and (by_group := group.pop("step", 0)) > step:
            step = by_group
            for state in states:
                state["step"] = step
        if "bias_correction" in live:
            group["step"] = step
        group.update({key: value for key, value in live.items() if key not in group})


def _can_name(trainer: Trainer) -> bool:
    """False for a composite optimizer, and for one that also steps a criterion's parameters."""
    is_plain = "param_groups" in trainer.optimizer.state_dict()
    return is_plain and all(
        map(trainer.strategy.optimizer_layout().entries_of, trainer.optimizer.params)
    )


def _counting(trainer: Trainer) -> dict[str, Any]:
    owners = {
        "scaler": getattr(trainer.optimizer, "scaler", None),
        "plateau": getattr(trainer.lr_scheduler, "lr_scheduler", None),
    }
    return {name: owner for name, owner in owners.items() if hasattr(owner, _COUNTERS[name][0])}
