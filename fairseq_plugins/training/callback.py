"""What hangs on the step: saving, signals, and each figure in the log beside the loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairseq_plugins.adapters.trainer_adapter import Log
from fsdp_mt.batching.packed import PackedBatch


class Callback:
    """The trainer calls these methods on every rank. A subclass overrides those that it needs.

    They stand in the order of their calls. During an update, none may read a tensor's value,
    because on a GPU that waits for the device.
    """

    def before_loading_epoch(self) -> None:
        """The next epoch's training data is about to be loaded."""

    def before_epoch(self) -> None:
        """Its first update comes next."""

    def before_update(self) -> None:
        """The update's micro-batches come next."""

    def after_micro_batch(self, sample: Any, batch: PackedBatch | None) -> None:
        """For each micro-batch that is no dummy.

        Args:
            sample: as the task's dataset collated it. `ntokens` and `nsentences` are plain numbers.
            batch: its packed form, whose `lengths` is a numpy array. It is None if the run has
                neither our model nor our criterion.
        """

    def numbers_to_sum(self) -> Sequence[float]:
        """This rank's numbers, of which every rank must give as many.

        They travel with the update's logs, and so need no collective of their own.
        """
        return ()

    def receive_sums(self, sums: np.ndarray) -> None:
        """The sums of `numbers_to_sum` over all ranks."""

    def after_logging(self, logs: list[Log], is_training: bool) -> None:
        """The logs of an update, or of a validation batch, have just gone into fairseq's meters."""

    def after_update(self) -> None:
        """Also called for an update that was dropped, after an overflow or for want of memory."""

    def before_validation(self, subset: str) -> None:
        """The subset's meters are not open yet."""

    def before_validation_batch(self) -> None:
        """What is logged here goes into the subset's meters."""

    def after_training(self) -> None:
        """The run has reached its end. It isn't called for one that a signal or an error stops."""
