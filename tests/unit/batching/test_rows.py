"""`--row-width`, and the packed batches that a model gets from its trainer."""

import random

import numpy as np
import pytest
import torch

from fsdp_mt.batching import rows
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.shape import Shape, usual_shape
from tests.support import toys
from tests.support.models import ours, packed

PAD = 1


@pytest.mark.parametrize("seed", range(20))
def test_every_sentence_is_whole_and_beside_its_translation(seed):
    rng = random.Random(seed)
    longest, count = rng.choice([3, 30, 300]), rng.randint(1, 60)
    sides = [[[4 + n] * rng.randrange(longest) for n in range(count)] for _ in range(2)]
    sample = toys.collate(*sides)
    grids = sample["net_input"]["src_tokens"], sample["net_input"]["prev_output_tokens"]
    batch = PackedBatch.in_rows(*grids, PAD, usual_shape(256, rng.choice([4, 32, 128])))

    def sentences(side):
        tokens, positions = (side.packing.unpack(x) for x in (side.tokens, side.positions))
        assert (tokens[side.segments == 0] == PAD).all()
        for row, segments in enumerate(side.segments):
            for number in range(1, segments.max() + 1):
                own = segments == number
                assert positions[row, own].tolist() == list(range(2, 2 + own.sum()))
                yield tokens[row, own].tolist()

    expected = [([*source, 2], [2, *target]) for source, target in zip(*sides, strict=True)]
    found = zip(sentences(batch.source), sentences(batch.target), strict=True)
    assert sorted(found) == sorted(expected)
    assert torch.equal(batch.pack(grids[1], PAD), batch.target.tokens)
    assert torch.equal(batch.unpack(batch.target.tokens), grids[1] * (grids[1] != PAD))


@pytest.mark.parametrize(
    ("length", "shape"),
    [(1, (36, 128)), (20, (36, 128)), (26, (18, 256)), (65, (36, 256)), (129, (36, 256))],
)
def test_a_full_batch_takes_the_first_shape_that_holds_it(length, shape):
    lengths = np.full((2, 4096 // length), length)
    assert rows.place(lengths, usual_shape(4096, 128)).shape == shape


@pytest.mark.parametrize("options", ["", "--encoder-learned-pos --decoder-learned-pos"])
def test_no_sentence_sees_another(options):
    model = ours(options)[0]
    pairs = [[[5, 6, 7], [8], [9, 10]], [[11], [12, 13, 14], [15, 16]]]

    def logits():
        inputs = packed(toys.collate(*pairs), Shape(1, 16))["net_input"]
        return model(**inputs)[0]

    before = logits()
    for side in pairs:
        side[1] = [20] * len(side[1])
    after = logits()
    assert torch.equal(before[[0, 2]], after[[0, 2]])
    assert not torch.equal(before[1], after[1])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["src_tokens", "prev_output_tokens"])
def test_a_criterion_that_changes_the_tokens_gets_their_result(name, in_place):
    model, criterion = ours()
    sample, plain = packed(toys.batch(5), Shape(2, 32)), toys.batch(5)
    for inputs in (sample["net_input"], plain["net_input"]):
        tokens = inputs[name] if in_place else inputs[name].clone()
        inputs[name] = tokens.masked_fill_(tokens > 9, 3)
    torch.testing.assert_close(criterion(model, sample)[0], criterion(model, plain)[0])
