"""The places where fairseq saves and loads checkpoints, or otherwise calls `torch.load`."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils as stock
from fairseq.dataclass.utils import omegaconf_no_object_check, overwrite_args_by_name
from fairseq.file_io import PathManager
from omegaconf import DictConfig, OmegaConf

from fairseq_plugins.checkpoints.reading import open_checkpoint, open_model
from fairseq_plugins.config.nodes import get_option
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.patches.training_subset import set_apart
from fairseq_plugins.training.persistence.resumable import ResumableTrainer
from fairseq_plugins.training.persistence.start import start_or_resume
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization.stored_tensors import read_all

logger = logging.getLogger(__name__)

_stock_save, _stock_load = stock.save_checkpoint, stock.load_checkpoint


def save_checkpoint(cfg: Any, trainer: Any, epoch_itr: Any, val_loss: float | None) -> None:
    """fairseq's copies over the last checkpoint in place, and lets each rank save on its own."""
    if isinstance(trainer, ResumableTrainer):
        trainer.checkpointer.save_if_due(CheckpointSettings.read(cfg), epoch_itr, val_loss)
    else:
        _stock_save(cfg, trainer, epoch_itr, val_loss)


def load_checkpoint(cfg: Any, trainer: Any, **iterator_options: Any) -> tuple[Any, Any]:
    """fairseq's starts afresh if one name is missing, and counts the position in batches.

    It is also the last call before the training set is loaded.
    """
    set_apart(trainer.cfg.dataset, trainer.task)
    if isinstance(trainer, ResumableTrainer):
        return start_or_resume(CheckpointSettings.read(cfg), trainer, **iterator_options)
    return _stock_load(cfg, trainer, **iterator_options)


def load_checkpoint_to_cpu(
    path: str,
    arg_overrides: dict[str, Any] | None = None,
    load_on_all_ranks: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """fairseq's fails on torch 2.6+, knows no sharded checkpoint of ours, and checks nothing."""
    path = PathManager.get_local_path(str(path))
    state = open_model(path, trust=trust).state
    if path.endswith("-shard0.pt") and "fsdp_metadata" in state:
        # Opening the whole refuses shards of several saves.
        open_checkpoint(path.removesuffix("-shard0.pt") + ".pt", None, trust)
    state = read_all(state)

    if state.get("args") is not None:
        vars(state["args"]).update(arg_overrides or {})
    if state.get("cfg") is not None:
        with omegaconf_no_object_check():
            state["cfg"] = OmegaConf.create(state["cfg"])
        OmegaConf.set_struct(state["cfg"], True)
        overwrite_args_by_name(state["cfg"], arg_overrides or {})
        _warn_of_another_criterion(state["cfg"], (arg_overrides or {}).get("criterion"))
    return stock._upgrade_state_dict(state)


def _warn_of_another_criterion(cfg: DictConfig, wanted: object) -> None:
    """fairseq's overrides, such as the flags of `fairseq-validate`, change only its options."""
    kept = get_option(get_option(cfg, "criterion"), "_name")
    if isinstance(wanted, str) and kept not in (None, wanted):
        logger.warning(
            "--criterion %s has no effect: a checkpoint keeps the criterion of its run, %s.",
            *(wanted, kept),
        )


def load_ema_from_checkpoint(fpath: str) -> dict[str, Any]:
    """fairseq's fails on torch 2.6+. The average takes the place of the weights."""
    state = stock.load_checkpoint_to_cpu(fpath)  # ours, bound to --trust-checkpoint
    average = (state.get("extra_state") or {}).get("ema")
    if not average:
        raise CheckpointError(f"{fpath} has no averaged weights. Train with --store-ema.")
    # The caller may save it, and a pickled config object would need trust.
    state["cfg"] = OmegaConf.to_container(state["cfg"], enum_to_str=True)
    state["model"] = {
        name: tensor.float() if tensor.dtype == torch.float16 else tensor
        for name, tensor in average.items()
    }
    return state


def broadcast_object(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
    """fairseq's sends objects between the ranks of a job through `torch.load`."""
    box = [obj]
    dist.broadcast_object_list(box, src_rank, group, dist_device)
    return box[0]
