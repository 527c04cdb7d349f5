"""Takes a trainer's state for a checkpoint. `resume` is the reverse."""

from fairseq import utils
from fairseq.logging import metrics

from fairseq_plugins.checkpoints.contents import State, TrainerState, Weights, model_state
from fairseq_plugins.checkpoints.differences import vocabulary_of
from fairseq_plugins.config.nodes import as_dict
from fairseq_plugins.training.persistence import optimizer_state
from fairseq_plugins.training.trainer import Trainer


def capture(trainer: Trainer, gather: bool) -> State:
    """Under FSDP, every rank must call it.

    Args:
        gather: whether rank 0 gets whole tensors, or each rank a `Slice` of a sharded one.
    """
    criterion, meters = trainer.get_criterion(), metrics.state_dict()
    # Nothing reads these, and the stock --eval-bleu's are arrays, which only pickle can load.
    meters.pop("valid", None)
    has_optimizer = not trainer.settings.checkpoints.no_save_optimizer_state
    weights = trainer.strategy.weights(gather)
    return TrainerState(
        symbols=vocabulary_of(trainer.task),
        criterion_name=type(criterion).__name__,
        criterion=criterion.state_dict() if utils.has_parameters(criterion) else None,
        optimizer_name=type(trainer.optimizer).__name__,
        optimizer=optimizer_state.capture(trainer, gather) if has_optimizer else None,
        scheduler=trainer.lr_scheduler.state_dict(),
        num_updates=trainer.get_num_updates(),
        earlier_history=trainer.optimizer_history,
        meters=meters,
        training_time=trainer.cumulative_training_time(),
        averages=_averages(trainer, gather),
        start_scores=trainer.start_scores,
    ).added_to(model_state(as_dict(trainer.cfg), weights, trainer.task.state_dict()))


def _averages(trainer: Trainer, gather: bool) -> tuple[Weights, ...]:
    if trainer.task_uses_ema:
        return trainer.ema.model.state_dict(), trainer.ema.fp32_params
    return (trainer.ema.state_dict(gather),) if trainer.settings.ema else ()
