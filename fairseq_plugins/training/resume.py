"""Restores a trainer from a full checkpoint. Each rank maps the file and reads what it needs."""

import copy
import logging
import os
import time
from typing import TYPE_CHECKING, Any

from fairseq import utils
from fairseq.logging import meters, metrics

from fairseq_plugins.checkpoint_files import read_checkpoint
from fairseq_plugins.models.layers import FAST_PATH_COPIES
from fsdp_mt.errors import CheckpointError
from fsdp_mt.sharding.optimizer_state import shard_state

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Each of these computes what the stock one does, so either may continue the other's run.
_STOCK_TWIN = {
    "cpu_adam": "adam",
    "fused_label_smoothed_cross_entropy": "label_smoothed_cross_entropy",
}


def resume(
    trainer: "Trainer",
    filename: str,
    reset_optimizer: bool = False,
    reset_lr_scheduler: bool = False,
    optimizer_overrides: dict[str, Any] | None = None,
    reset_meters: bool = False,
) -> dict[str, Any] | None:
    """Returns the checkpoint's extra state, or None if the run is a new one."""
    trainer._optim_history = []
    if not os.path.isfile(filename):
        logger.info("No existing checkpoint found %s", filename)
        return None
    state = read_checkpoint(filename)
    trainer._optim_history = state["optimizer_history"]
    remedy = "Restore the options that it was trained with, or choose another --save-dir."
    try:
        _load_model(trainer, state)
        remedy = "Add --reset-optimizer to go on from its weights alone."
        if state.get("last_optimizer_state") is not None and not reset_optimizer:
            _load_optimizer(trainer, state, reset_lr_scheduler, optimizer_overrides)
    except CheckpointError as error:
        raise CheckpointError(f"Can't resume from {filename}. {error} {remedy}") from error

    # A copy, since the file may be overwritten while these are still in use.
    extra = copy.deepcopy({k: v for k, v in state["extra_state"].items() if "ema" not in k})
    position = extra["train_iterator"]
    _convert_position(position, state, trainer.data_parallel_world_size)
    trainer._previous_training_time = extra.get("previous_training_time", 0)
    trainer._start_time = time.time()
    trainer.lr_step(position["epoch"])
    if "metrics" in extra and not reset_meters and position["iterations_in_epoch"] > 0:
        metrics.load_state_dict(extra["metrics"])
        for meter in metrics.get_meters("default").values():
            if isinstance(meter, meters.TimeMeter):
                meter.reset()
    updates = trainer.get_num_updates()
    logger.info(
        "Loaded checkpoint %s (epoch %d @ %d updates)", filename, position["epoch"], updates
    )
    return extra


def _convert_position(position: dict[str, Any], state: dict[str, Any], ranks: int) -> None:
    """The position counts each rank's batches, and the ranks take an epoch's batches in turn."""
    options = (state.get("cfg") or {}).get("distributed_training") or vars(state["args"])
    done = position["iterations_in_epoch"] * options["distributed_world_size"]
    position["iterations_in_epoch"], repeated = divmod(done, ranks)
    if repeated:
        logger.warning("The rank count has changed, so %d batches are seen again.", repeated)


def _load_model(trainer: "Trainer", state: dict[str, Any]) -> None:
    trainer.task.load_state_dict(state.get("task_state") or {})
    trainer.get_model().set_num_updates(state["optimizer_history"][-1].get("num_updates", 0))
    try:
        trainer.load_weights(_without_copies(state["model"]))
    except RuntimeError as error:  # how torch says that a state dict doesn't fit
        details = "; ".join(line.strip() for line in str(error).splitlines()[1:3])
        raise CheckpointError(f"The weights don't fit the model: {details[:400]}") from error
    if utils.has_parameters(trainer.get_criterion()):
        trainer.get_criterion().load_state_dict(state["criterion"])
    if trainer.cfg.ema.store_ema:
        extra = state["extra_state"]
        if "ema" not in extra:
            logger.warning("The checkpoint has no EMA, so the average starts from its weights.")
        average = state["model"] | (extra.get("ema_fp32_params") or extra.get("ema") or {})
        trainer.ema.restore(_without_copies(average), trainer.cfg.ema.ema_fp32)


def _load_optimizer(
    trainer: "Trainer",
    state: dict[str, Any],
    reset_lr_scheduler: bool,
    overrides: dict[str, Any] | None,
) -> None:
    for part in ("optimizer", "criterion"):
        node = (state.get("cfg") or {}).get(part) or {"_name": getattr(state["args"], part)}
        then = node["_name"] if isinstance(node, dict) else node._name
        now = trainer.cfg[part]._name
        if _STOCK_TWIN.get(then, then) != _STOCK_TWIN.get(now, now):
            raise CheckpointError(f"It was trained with --{part} {then}, not {now}.")

    saved = state["last_optimizer_state"]
    is_named = any(
        isinstance(key, str) for key in saved.get("param_groups", [{}])[0].get("params", ())
    )
    if trainer.can_name_optimizer_state():
        layout = trainer.layout
        named = saved if is_named else _name_stock_state(state, [e.name for e in layout.trained()])
        local = shard_state(layout, named, list(trainer.optimizer.params))
    elif is_named:
        raise CheckpointError("Unsharded 16-bit training can't take over its optimizer's state.")
    else:
        local = copy.deepcopy(saved)
    try:
        trainer.optimizer.load_state_dict(local, overrides)
    except ValueError as error:
        raise CheckpointError(f"The optimizer's state doesn't fit: {error}.") from error

    history = state["optimizer_history"][-1]
    if not reset_lr_scheduler:
        trainer.lr_scheduler.load_state_dict(history["lr_scheduler_state"])
    trainer.set_num_updates(history["num_updates"])


def _name_stock_state(state: dict[str, Any], trained: list[str]) -> dict[str, Any]:
    """Stock fairseq numbers its parameters in the order of the weights, unused copies included."""
    saved, weights = state["last_optimizer_state"], state["model"]
    unused = set(weights) - set(_without_copies(weights))
    numbered = unused | set(trained)
    order = [name for name in weights if name in numbered]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    names = dict(zip(numbers, order, strict=False))
    if (
        "fsdp_metadata" in state
        or len(numbers) != len(order)
        or len(saved["param_groups"]) != 1
        or any(
            getattr(value, "ndim", 0) > 0 and value.shape != weights[names[number]].shape
            for number, values in saved["state"].items()
            for value in values.values()
        )
    ):
        raise CheckpointError(
            "Its optimizer's state is flattened or for other parameters, and has no names."
        )
    return saved | {
        "state": {names[number]: values for number, values in saved["state"].items()},
        "param_groups": [saved["param_groups"][0] | {"params": trained}],
    }


def _without_copies(weights: dict[str, Any]) -> dict[str, Any]:
    """Leave out the unused copies of encoder layers, which are known by the `fc1` beside them."""

    def is_copy(name: str) -> bool:
        layer, _, leaf = name.rpartition(".")
        return leaf in FAST_PATH_COPIES and f"{layer}.fc1.weight" in weights

    return {name: tensor for name, tensor in weights.items() if not is_copy(name)}
