"""Saves checkpoints inside a test's ranks."""

from unittest import mock

from tests.support.runs import train


def resave(command):
    """Resume, and save again without an update."""
    from fairseq import checkpoint_utils
    from fairseq_cli import train as loop

    def only_save(cfg, trainer, task, iterator):
        iterator.next_epoch_itr()
        checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, iterator, None)
        return [None], True

    with mock.patch.object(loop, "train", only_save):
        assert train(command) == []
