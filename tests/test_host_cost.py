"""What an update asks of the host, by counts. Its time is in benchmarks/host.py."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import host
from benchmarks.counters import cost_of_update, count_calls, count_operations
from benchmarks.fairseq_ranks import COLLATE_AHEAD, instead_of_the_loop
from fsdp_mt.nn.dropout import dropout
from tests.runs import OURS, PLUGIN, flags, train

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


READS = {
    "item": lambda x: x[0].item(),
    "float": lambda x: float(x[0]),
    "int": lambda x: int(x[0]),
    "bool": lambda x: bool(x[0]),
    "format": lambda x: f"{x[0]:.1f}",
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x),
    "masked_select": lambda x: x.masked_select(x > 0),
    "boolean indexing": lambda x: x[x > 0],
    "boolean assignment": lambda x: x.clone().__setitem__(x > 0, x),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
}


@pytest.mark.parametrize("kind", READS)
def test_a_planted_read_is_seen_once_also_in_backward(kind):
    x, leaf = torch.ones(3), torch.ones(3, requires_grad=True)
    (read,) = count_operations(lambda: READS[kind](x)).reads
    assert read.place.startswith(__file__)
    assert not read.is_exempt

    @leaf.register_hook
    def plant(grad):
        READS[kind](grad)

    (read,) = count_operations(lambda: leaf.sum().backward()).reads
    assert read.is_in_micro_batch


def test_reads_in_and_between_micro_batches_are_told_from_those_around_them():
    x = torch.ones(())
    task = SimpleNamespace(step=lambda: x.tolist())

    def update():
        x.item()
        for _ in range(2):
            task.step()
            x.numpy()

    reads = count_operations(update, [(task, "step")]).reads
    assert [read.is_in_micro_batch for read in reads] == [False, True, True, True, False]


def test_the_seed_of_dropout_is_exempt():
    x = torch.ones(8)
    reads = count_operations(lambda: dropout(x, 0.5).tolist()).reads
    assert [read.kind for read in reads if not read.is_exempt] == ["tolist"]


def test_operations_are_counted_without_views_and_allocations():
    x, rows = torch.ones(2, 3, requires_grad=True), torch.tensor([1])

    def work():
        torch.empty_like(x).t_()
        x.detach()[rows]
        x.view(3, 2).t()[None].exp().backward(x.new_empty(1, 2, 3))

    x.grad = torch.zeros(2, 3)
    tally = count_operations(work)
    tally.operations.pop("clone", None)  # of a gradient that backward has to reshape
    assert tally == ({"index": 1, "exp": 1, "mul": 1, "add_": 1}, [])


def test_python_and_c_calls_are_counted():
    def helper():
        return len("")

    def work(times):
        for _ in range(times):
            helper()

    assert count_calls(lambda: work(50)) - count_calls(lambda: work(0)) == 100
