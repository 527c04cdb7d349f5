"""Reads and saves checkpoints, also inside a test's ranks."""

import re
from unittest import mock

from tests.support.runs import train


def read_checkpoint(path):
    """A full or sharded checkpoint, as a full one in memory."""
    from fairseq_plugins.checkpoints.reading import open_checkpoint
    from fsdp_mt.serialization.stored_tensors import read_all

    return read_all(open_checkpoint(path).state)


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


def beside_the_record(paths):
    """Those of a save directory's paths that are not its configs, its versions or its log."""
    record = re.compile(r"config(\.\d+)?\.yaml|versions\.txt|fsdp-mt\.log")
    return [path for path in paths if not record.fullmatch(path.name)]
