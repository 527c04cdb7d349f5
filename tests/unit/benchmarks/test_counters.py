"""The counters of an update's calls, operations and reads from the device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.harness.counters import count_calls, count_operations
from fsdp_mt.nn.dropout import dropout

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
