"""What an update asks of the host, by counts. Its time is in benchmarks/host.py."""

import pytest

from benchmarks import host
from benchmarks.harness.counters import cost_of_update
from benchmarks.harness.fairseq_ranks import COLLATE_AHEAD, instead_of_the_loop
from tests.support.runs import OURS, PLUGIN, flags, train

WARM_UP = 2


def cost_after_warm_up(command):
    costs = []

    def measure(trainee):
        for _ in range(WARM_UP):
            trainee.update()
        costs.append(cost_of_update(trainee))

    with instead_of_the_loop(measure, WARM_UP + 2):
        train(command)
    return costs[0]


@pytest.fixture
def costs(data, ranks, tmp_path):
    def on(size, options=""):
        command = flags(data, tmp_path, PLUGIN, OURS, host.FLAGS, COLLATE_AHEAD, options)
        return ranks(size).run(cost_after_warm_up, command)

    return on


def test_an_update_takes_few_calls_and_operations(costs):
    (cost,) = costs(1)
    assert cost.operations["mm"] + cost.operations["addmm"] > 100, "the update was not seen"
    assert cost.calls <= 30_000
    assert cost.operations.total() <= 1_000, cost.operations


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, ""),
        (2, "--update-freq 2"),
        (1, "--cpu-offload --optimizer cpu_adam"),
        (1, "--report-accuracy"),
        (1, "--row-width 16"),
    ],
)
def test_no_micro_batch_reads_a_value_and_an_update_at_most_two(size, options, costs):
    for cost in costs(size, options):
        reads = [read for read in cost.reads if not read.is_exempt]
        assert [read for read in reads if read.is_in_micro_batch] == []
        assert len(reads) <= 2, reads
