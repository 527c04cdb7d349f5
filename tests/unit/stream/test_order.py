"""The order of a source's lines."""

import numpy as np
import pytest

from fsdp_mt.stream.order import lines_at


def order(size, start, stop, key=7):
    positions = np.arange(start, stop)
    return lines_at(positions, np.full_like(positions, size), np.full(stop - start, key, np.uint32))


@pytest.mark.parametrize("size", [1, 2, 3, 511, 512, 513, 4097, 2**16, 2**16 + 1, 200_003])
def test_each_pass_has_each_line_once_in_an_order_of_its_own(size):
    passes = order(size, 0, 2 * size).reshape(2, size)
    assert (np.sort(passes) == np.arange(size)).all()
    if size > 3:
        assert (passes[0] == passes[1]).mean() < 0.02
        assert (passes[0] == order(size, 0, size, key=8)).mean() < 0.02


def test_a_stretch_of_a_pass_is_scattered_over_few_blocks_from_all_over():
    size = 3 * 10**9
    lines = order(size, size + 2**20, size + 2**20 + 2**16)
    assert len(np.unique(lines)) == len(lines)
    assert np.count_nonzero(np.diff(np.sort(lines)) > 1) <= 128
    assert np.histogram(lines[:256], bins=4, range=(0, size))[0].min() > 25
    assert np.mean(np.abs(np.diff(lines)) < 512) < 0.02


def test_a_line_comes_early_as_often_as_late():
    keys = np.arange(4000, dtype=np.uint32)
    first = lines_at(np.zeros(4000, int), np.full(4000, 10), keys)
    second = lines_at(np.ones(4000, int), np.full(4000, 10), keys)
    assert np.bincount(first).min() > 330
    assert np.bincount((second - first) % 10)[1:].min() > 300
