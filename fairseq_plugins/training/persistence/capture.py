"""What a trainer puts into a checkpoint. `resume` is the reverse."""

import time
from typing import TYPE_CHECKING, Any

from fairseq import utils
from fairseq.logging import metrics
from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.differences import vocabulary_of
from fairseq_plugins.checkpoints.reading import format_version
from fairseq_plugins.training.persistence import optimizer_state

if TYPE_CHECKING:
    from fairseq_plugins.training.trainer import Trainer


def capture(trainer: "Trainer", gather: bool) -> dict[str, Any]:
    criterion, task_state = trainer.get_criterion(), trainer.task.state_dict()
    history = {
        "criterion_name": type(criterion).__name__,
        "optimizer_name": type(trainer.optimizer).__name__,
        "lr_scheduler_state": trainer.lr_scheduler.state_dict(),
        "num_updates": trainer.get_num_updates(),
    }
    extra: dict[str, Any] = {"metrics": metrics.state_dict()}
    # Nothing reads these, and the stock --eval-bleu's are arrays, which only pickle can load.
    extra["metrics"].pop("valid", None)
    extra["previous_training_time"] = trainer.cumulative_training_time()
    if trainer._task_uses_ema:
        extra["ema"], extra["ema_fp32_params"] = (
            trainer.ema.model.state_dict(),
            trainer.ema.fp32_params,
        )
    elif trainer.cfg.ema.store_ema:
        extra["ema"] = trainer.ema.state_dict(gather)
    vocabulary = {k: v for k, v in vocabulary_of(trainer.task).items() if k not in task_state}
    state = {
        "args": None,
        "cfg": OmegaConf.to_container(trainer.cfg, resolve=True, enum_to_str=True),
        "model": trainer._weights(gather),
        "criterion": criterion.state_dict() if utils.has_parameters(criterion) else None,
        "optimizer_history": [*(trainer._optim_history or ()), history],
        "task_state": task_state,
        "extra_state": extra,
        "fsdp_mt": {
            "format_version": format_version(task_state),
            "time": time.time(),
            "vocabulary": vocabulary,
        },
    }
    if not trainer.cfg.checkpoint.no_save_optimizer_state:
        state["last_optimizer_state"] = optimizer_state.capture(trainer, gather)
    return state
