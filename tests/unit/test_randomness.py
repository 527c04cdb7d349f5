"""The seeds of micro-batches."""

import torch


def test_each_seed_update_and_place_has_draws_of_its_own():
    from fsdp_mt.randomness import seed_micro_batch

    def draw(*key):
        seed_micro_batch(key, [])
        return float(torch.rand(()))

    keys = [(seed, update, place) for seed in (1, 2, -1) for update in (0, 1) for place in (0, 1)]
    assert len({draw(*key) for key in keys}) == len(keys)
    assert draw(1, 0, 1) == draw(1, 0, 1)
