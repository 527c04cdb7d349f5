"""Lists an update's collectives inside a test's ranks."""

import logging
from unittest import mock

from tests.support import mixes


def traced_update(mix):
    trainer, logger = mixes.build_trainer(mix), logging.getLogger("fsdp_mt.trace")
    from fsdp_mt.distributed import collectives

    with (
        mock.patch.object(logger, "debug") as log,
        mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather,
    ):
        trainer.train_step(mixes.local_batches(mix, 0))
    return gather.call_count, [call.args[0] % call.args[1:] for call in log.call_args_list]
