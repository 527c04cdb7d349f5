"""The choice of each stage's layers."""

import itertools
import random
from unittest import mock

import pytest

from fsdp_mt.pipeline.balance import balance_by_cost
from tests.support.pipelines import pipeline
from tests.support.toys import toy_task


def test_the_chosen_balance_has_the_cheapest_costliest_stage():
    rng = random.Random(0)
    for _ in range(200):
        costs = [rng.choice([0, 1, 3, 4, 20]) for _ in range(rng.randint(1, 9))]
        stages = rng.randint(1, len(costs))

        def costliest(cuts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

        balance = balance_by_cost(costs, stages)
        assert (len(balance), sum(balance)) == (stages, len(costs))
        assert min(balance) > 0
        best = min(map(costliest, itertools.combinations(range(1, len(costs)), stages - 1)))
        assert costliest(list(itertools.accumulate(balance))[:-1]) == best


@pytest.mark.parametrize(("vocabulary", "balance"), [(31, [3, 3, 2]), (3000, [4, 3, 1])])
def test_the_balance_counts_the_embeddings_and_the_output_layer(vocabulary, balance, caplog):
    with (
        mock.patch("tests.support.toys.toy_task", return_value=toy_task(vocabulary)),
        caplog.at_level("INFO"),
    ):
        pipeline("--pipeline-devices 0,1,2")
    assert f"3 stages on cpu:0, cpu:1, cpu:2: balance {balance}" in caplog.text
