"""Places sentence pairs in rows of a static shape, with source row i beside target row i."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fsdp_mt.batching.shape import Shape


class Placement(NamedTuple):
    shape: Shape
    starts: np.ndarray  # (2, pairs): where each source and target begins in its flattened grid
    segments: np.ndarray  # (pairs): each one's number in its row, from 1


def place(lengths: np.ndarray, usual: Shape) -> Placement:
    """The pairs in the first shape that holds them. `lengths` is (2, pairs)."""
    total = lengths.sum(axis=1).max()
    shapes = (s for s in _shapes(usual, int(lengths.max())) if s.rows * s.width >= total)
    attempts = (method(lengths, shape) for shape in shapes for method in (_deal, _first_fit))
    return next(placement for placement in attempts if placement is not None)


def _shapes(usual: Shape, longest: int) -> Iterator[Shape]:
    """Half as many rows of twice the width have half the gaps. More rows are the last resort."""
    shape = usual
    if longest <= shape.width:
        yield shape
    shape = _wider(shape)
    while shape.width < longest:
        shape = _wider(shape)
    for doublings in itertools.count():
        yield Shape(shape.rows << doublings, shape.width)


def _wider(shape: Shape) -> Shape:
    return Shape(-(-shape.rows // 2), 2 * shape.width)


def _deal(lengths: np.ndarray, shape: Shape) -> Placement | None:
    """In each round, the longest pairs that are left go to the emptiest rows, one to a row."""
    # One array for each side, as numpy indexes a vector several times as fast as a matrix.
    sources, targets = lengths
    source_used, target_used, counts = np.zeros((3, shape.rows), np.int64)
    left, rounds = np.argsort(-np.maximum(sources, targets), kind="stable"), []
    while len(left):
        pairs, left = left[: shape.rows], left[shape.rows :]
        rows = np.maximum(source_used, target_used).argsort(kind="stable")[: len(pairs)]
        ends = source_used[rows] + sources[pairs], target_used[rows] + targets[pairs]
        fits = np.maximum(*ends) <= shape.width
        if not (fitting := np.count_nonzero(fits)):
            return None
        if fitting < len(pairs):
            left = np.concatenate([pairs[~fits], left])
            pairs, rows, ends = pairs[fits], rows[fits], (ends[0][fits], ends[1][fits])
        source_used[rows], target_used[rows] = ends
        counts[rows] = segments = counts[rows] + 1
        rounds.append((pairs, rows, segments, *ends))
    dealt = np.concatenate(rounds, axis=1)  # (5, pairs)
    dealt = dealt.take(dealt[0].argsort(), axis=1)
    return Placement(shape, dealt[1] * shape.width + dealt[3:] - lengths, dealt[2])


def _first_fit(lengths: np.ndarray, shape: Shape) -> Placement | None:
    """Each pair in turn, the longest first. It is slower, and packs long sentences tighter."""
    sources, targets = used = np.zeros((2, shape.rows), np.int64)
    counts = np.zeros(shape.rows, np.int64)
    placement = Placement(shape, np.empty_like(lengths), np.empty_like(lengths[0]))
    for pair in np.argsort(-lengths.sum(axis=0), kind="stable").tolist():
        source, target = lengths[:, pair].tolist()
        fits = (sources <= shape.width - source) & (targets <= shape.width - target)
        if not fits[row := int(fits.argmax())]:
            return None
        placement.starts[:, pair] = row * shape.width + used[:, row]
        used[:, row] += source, target
        counts[row] += 1
        placement.segments[pair] = counts[row]
    return placement
