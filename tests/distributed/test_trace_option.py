"""`--fsdp-trace` switches the trace on, and nothing else does."""

import logging

import pytest

from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train
from tests.support.traces import tracing


def traced(command):
    with tracing() as lines:
        logging.getLogger("fsdp_mt.trace").setLevel(logging.NOTSET)
        train(command)
    return lines


@pytest.mark.parametrize("is_on", [False, True])
def test_each_rank_logs_its_collectives(is_on, data, ranks, tmp_path):
    options = "--max-update 1 --no-save --disable-validation", "--fsdp-trace" * is_on
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, *options)
    for rank, lines in enumerate(ranks(2).run(traced, command)):
        assert (
            any(line.startswith(f"rank {rank} | decoder.layers.1 | all-gather") for line in lines)
            == is_on
        )
