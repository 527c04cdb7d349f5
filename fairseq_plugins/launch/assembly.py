"""Puts a run's trainer together: the model's savers, the strategy, the step and its callbacks."""

import contextlib
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fairseq.dataclass import utils as dataclass_utils
from fairseq.trainer import Trainer as StockTrainer

from fairseq_plugins.config.modes import stock_only_feature
from fairseq_plugins.config.settings import RunSettings
from fairseq_plugins.launch.signals import StopOnSignal
from fairseq_plugins.training.callback import Callback
from fairseq_plugins.training.model_setup import finish_model
from fairseq_plugins.training.monitors import monitors_for
from fairseq_plugins.training.monitors.time_left import Display
from fairseq_plugins.training.persistence.resumable import ResumableTrainer
from fairseq_plugins.training.persistence.writers import Writer
from fairseq_plugins.training.strategies import choose_strategy
from fairseq_plugins.training.worker_state import keep_state_from_workers

logger = logging.getLogger(__name__)

# fairseq's `main` keeps its trainer to itself, and doesn't tell it that training has ended.
_callbacks: ContextVar[list[Callback]] = ContextVar("callbacks")


@contextlib.contextmanager
def announcing_the_end() -> Iterator[None]:
    """If nothing is raised within this, the callbacks of a trainer that was built in it hear so."""
    token = _callbacks.set([])
    try:
        yield
        for callback in _callbacks.get():
            callback.after_training()
    finally:
        _callbacks.reset(token)


def build_trainer(
    cfg: Any,
    task: Any,
    model: Any,
    criterion: Any,
    quantizer: Any = None,
    *,
    writer: Writer,
    display: Display | None = None,
) -> StockTrainer:
    """Takes the arguments of fairseq's `Trainer`."""
    if isinstance(cfg, Namespace):
        cfg = dataclass_utils.convert_namespace_to_omegaconf(cfg)
    if feature := stock_only_feature(cfg):
        logger.warning("%s runs on fairseq's own trainer, without our fixes to its step.", feature)
        return StockTrainer(cfg, task, model, criterion, quantizer)
    settings = RunSettings.read(cfg)
    strategy = choose_strategy(settings, criterion, cfg.distributed_training.device_id)
    finish_model(model, criterion, settings.model, settings.step.rows)
    trainer = ResumableTrainer(
        cfg, task, model, criterion, quantizer, settings, strategy, writer=writer
    )
    trainer.callbacks += [StopOnSignal(trainer), trainer.checkpointer]
    trainer.callbacks += monitors_for(trainer, display)
    _callbacks.get([]).extend(trainer.callbacks)
    keep_state_from_workers(trainer)
    return trainer


def trainer_class(writer: Writer, display: Display | None = None) -> type:
    """What stands in for fairseq's `Trainer`, which has no registry: calling it builds ours.

    It is a class, and not a function, so that programs can still subclass the stock trainer.
    """

    class Trainer(StockTrainer):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is Trainer:
                return build_trainer(*args, writer=writer, display=display, **kwargs)
            return super().__new__(cls)

    return Trainer
