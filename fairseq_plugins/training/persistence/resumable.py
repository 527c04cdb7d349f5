"""The trainer as fairseq's loop and users' programs see it: one that can be saved and loaded."""

from pathlib import Path
from typing import Any

from fairseq_plugins.adapters.trainer_adapter import Log
from fairseq_plugins.checkpoints.contents import State
from fairseq_plugins.training.persistence import resume
from fairseq_plugins.training.persistence.capture import capture
from fairseq_plugins.training.persistence.divergence import with_advice
from fairseq_plugins.training.persistence.saving import Checkpointer
from fairseq_plugins.training.persistence.writers import Writer
from fairseq_plugins.training.trainer import DivergenceError, Trainer


class ResumableTrainer(Trainer):
    """Its own `save_checkpoint` always writes a full checkpoint, from rank 0."""

    always_call_state_dict_during_save_checkpoint = True
    should_save_checkpoint_on_current_rank = Trainer.is_data_parallel_master

    def __init__(self, *args: Any, writer: Writer) -> None:
        super().__init__(*args)
        self.checkpointer = Checkpointer(self, writer)

    def train_step(self, *args: Any, **kwargs: Any) -> Log | None:
        try:
            return super().train_step(*args, **kwargs)
        except DivergenceError as error:
            self.checkpointer.finish_writing()
            raise with_advice(str(error), self) from error

    def consolidate_optimizer(self) -> None:
        """`state_dict` does that."""

    def state_dict(self) -> State:
        return capture(self, gather=True)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> State | None:
        path = Path(filename)
        if not path.exists():
            return None
        checkpoint = resume.read_together(path, self)
        resume.restore(self, checkpoint, *args, **kwargs)
        return checkpoint.extra_state
