"""Cuts a sequence of layers into stages."""

import itertools
from collections.abc import Sequence


def balance_by_cost(costs: Sequence[int], stages: int) -> list[int]:
    """The number of layers in each stage, such that the costliest stage costs the least.

    fairscale's solver may miss that by the cost of a whole layer, and an embedding is a large one.
    """
    totals = [0, *itertools.accumulate(costs)]
    # By the number of layers dealt out: the stages' costs from the highest down, and their sizes.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [])}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (sorted([*loads, totals[stop] - totals[start]])[::-1], [*sizes, stop - start])
                for start, (loads, sizes) in best.items()
                if start < stop
            )
            for stop in range(stage, len(costs) + 1)
        }
    return best[len(costs)][1]
