"""`--row-width`, and the packed batches that a model gets from its trainer."""

import random

import numpy as np
import pytest
import torch

from fsdp_mt.batching import rows
from fsdp_mt.batching.packed import PackedBatch
from tests import mixes, pipelines
from tests.compare import assert_same_updates, relative_error
from tests.logs import logged
from tests.runs import OURS, PLUGIN, SAVERS, STOCK, flags, refusal, train
from tests.test_model import ours, packed

PAD = 1


@pytest.mark.parametrize("seed", range(20))
def test_every_sentence_is_whole_and_beside_its_translation(seed):
    rng = random.Random(seed)
    longest, count = rng.choice([3, 30, 300]), rng.randint(1, 60)
    sides = [[[4 + n] * rng.randrange(longest) for n in range(count)] for _ in range(2)]
    sample = mixes.collate(*sides)
    grids = sample["net_input"]["src_tokens"], sample["net_input"]["prev_output_tokens"]
    batch = PackedBatch.in_rows(*grids, PAD, rows.usual_shape(256, rng.choice([4, 32, 128])))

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
    assert rows.place(lengths, rows.usual_shape(4096, 128)).shape == shape


@pytest.mark.parametrize("options", ["", "--encoder-learned-pos --decoder-learned-pos"])
def test_no_sentence_sees_another(options):
    model = ours(options)[0]
    pairs = [[[5, 6, 7], [8], [9, 10]], [[11], [12, 13, 14], [15, 16]]]

    def logits():
        inputs = packed(mixes.collate(*pairs), rows.Shape(1, 16))["net_input"]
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
    sample, plain = packed(mixes.batch(5), rows.Shape(2, 32)), mixes.batch(5)
    for inputs in (sample["net_input"], plain["net_input"]):
        tokens = inputs[name] if in_place else inputs[name].clone()
        inputs[name] = tokens.masked_fill_(tokens > 9, 3)
    torch.testing.assert_close(criterion(model, sample)[0], criterion(model, plain)[0])


def test_a_pipeline_takes_rows(stock):
    case = pipelines.Case()
    options = "--pipeline-balance 3,2,3 --row-width 32 --max-tokens 128"
    actual = pipelines.pipelined(case, options)[0]
    assert max(map(relative_error, actual, stock(pipelines.reference, case)[0])) < 1e-5


@pytest.mark.parametrize(
    "options",
    ["--report-accuracy --ignore-prefix-size 1", "--left-pad-target True"],
)
def test_a_run_in_rows_logs_what_a_padded_one_does_and_its_fill(options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--no-save --max-update 3", options)
    padded, in_rows = (ranks(1).run(logged, f"{command} --row-width {n}")[0] for n in (0, 32))
    assert_same_updates(in_rows["updates"], padded["updates"])
    for tag in ("train", "valid"):
        for key in ("loss_en-de", "loss_en-fr", "accuracy"):
            assert in_rows[tag][0].get(key) == pytest.approx(padded[tag][0].get(key), abs=1.1e-3)
    assert padded["train"][0]["fill"] == 1
    # Each sentence has as many tokens as its translation, and 90 tokens get 4 rows.
    tokens = sum(update["wpb"] for update in padded["updates"])
    assert in_rows["train"][0]["fill"] == round(tokens / (3 * 4 * 32), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{STOCK} --row-width 8", "--row-width needs layers that keep a row's sentences apart"),
        (f"{OURS} --row-width -1", "--row-width must be at least 1"),
        (f"{OURS} --optimizer adam --amp --deterministic", "--deterministic can't be combined"),
    ],
)
def test_what_cannot_work_is_refused(options, message, data, ranks, tmp_path):
    assert message in ranks(1).run(refusal, train, flags(data, tmp_path, PLUGIN, options))[0]
