"""Properties of the stream's plan, on random data, shares and limits."""

import collections
import itertools
import json
import os
import random

import numpy as np
import pytest

from fsdp_mt.batching.shape import Shape
from fsdp_mt.errors import DataError
from fsdp_mt.stream import draws
from fsdp_mt.stream.cutting import BatchLimits
from fsdp_mt.stream.sentence_files import SentenceReader, read_lengths
from tests.support.streams import LIMITS, Plan, write_folder

SEEDS = range(int(os.environ.get("STREAMS", 12)))


def random_limits(rng):
    tokens, rows = rng.choice([128, 512, 2048]), rng.random() < 0.5
    sentences = rng.choice([None, None, 7, 64])
    shape = Shape(tokens // 64, 64) if rows else None
    return BatchLimits(tokens, sentences, rng.choice([1, 8]), shape, 100, 100)


def random_case(seed, folder):
    rng = random.Random(seed)
    sizes = {f"en-l{n}": rng.choice([1, 9, 300, 2500]) for n in range(rng.randint(1, 6))}
    shares = [rng.choice([0.05, 1, 1, 4]) for _ in sizes]
    return rng, write_folder(folder, sizes, seed=seed), shares, random_limits(rng)


def assert_once_a_pass(plan, given, sources):
    """With those that it holds or owes, a source has given whole passes and a part of one."""
    state, counts = plan.state(), collections.Counter(itertools.chain.from_iterable(given))
    waiting = np.concatenate([state["held"], state["owed"]], axis=1).astype(int)
    found = plan._catalog.look_up(*waiting)
    counts.update(zip(found.sources.tolist(), found.lines.tolist(), strict=True))
    for number, source in enumerate(sources):
        own = [counts[number, line] for line in range(source.size)]
        assert max(own) - min(own) <= 1


@pytest.mark.parametrize("seed", SEEDS)
def test_any_ranks_and_any_resumes_give_the_same_micro_batches(seed, tmp_path):
    rng, sources, shares, limits = random_case(seed, tmp_path)
    expected = Plan(sources, shares, limits).take(120)
    found, state = [], None
    while len(found) < 90:
        ranks, steps = rng.randint(1, 3), rng.randint(1, 10)
        plans = [Plan(sources, shares, limits, state=state) for _ in range(ranks)]
        own = [plan.take(steps, ranks, rank) for rank, plan in enumerate(plans)]
        found += itertools.chain.from_iterable(zip(*own, strict=True))
        state = json.loads(json.dumps(plans[0].state()))
        assert all(plan.state() == state for plan in plans)
    assert found == expected[: len(found)]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_sentence_comes_once_a_pass_whatever_changes(seed, tmp_path):
    rng, sources, shares, limits = random_case(seed, tmp_path)
    plan, given = Plan(sources, shares, limits), []
    for _ in range(8):
        batches = plan.take(rng.randint(1, 40))
        assert {source for batch in batches for source, _ in batch} <= set(np.flatnonzero(shares))
        given += batches
        assert_once_a_pass(plan, given, sources)
        shares = [rng.choice([0, 1, 3]) for _ in sources]
        shares[rng.randrange(len(shares))] = 1
        if rng.random() < 0.5:
            plan.batches.switch(plan.mix(shares))
        else:
            plan = Plan(sources, shares, random_limits(rng), rng.randrange(9), plan.state())


@pytest.mark.parametrize("rows", [None, Shape(8, 64)])
def test_no_sentence_is_held_over_for_long(rows, tmp_path):
    sources = write_folder(tmp_path, {"en-de": 3000})
    given = [*itertools.chain(*Plan(sources, [1], LIMITS._replace(rows=rows)).take(900))]
    assert len(given) > 5 * 3000
    for passes in range(1, 5):
        counts = np.bincount([line for _, line in given[: 3000 * passes + 1800]])
        assert passes <= counts.min() <= counts.max() <= passes + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_any_10000_sentences_have_the_shares_within_a_point(seed, tmp_path):
    _, sources, shares, limits = random_case(seed, tmp_path)
    sources = write_folder(tmp_path, {str(source.pair): 2000 for source in sources}, seed=seed)
    plan, given = Plan(sources, shares, limits), []
    while len(given) < 30_000:
        given += [source for source, _ in plan.take(1)[0]]
    counts = np.cumsum(np.equal.outer(given, range(len(sources))), axis=0)
    found = (counts[10_000:] - counts[:-10_000]) / 10_000
    assert np.abs(found - np.array(shares) / sum(shares)).max() < 0.01


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_are_full_and_within_their_limits(seed, tmp_path):
    _, sources, shares, limits = random_case(seed, tmp_path)
    lengths = [[read_lengths(side, slice(None)) for side in each.sides] for each in sources]
    fills = []
    for batch in Plan(sources, shares, limits).take(60):
        own = np.array([[side[line] for side in lengths[source]] for source, line in batch])
        tokens = own.sum(axis=0).max() if limits.rows else own.max() * len(batch)
        assert tokens <= limits.tokens
        assert len(batch) <= (limits.max_sentences or len(batch))
        assert limits.rows or len(batch) < limits.multiple or len(batch) % limits.multiple == 0
        fills.append(max(tokens / limits.tokens, len(batch) / (limits.max_sentences or np.inf)))
    assert np.mean(fills) > (0.85 if limits.rows or limits.multiple == 1 else 0.55)


def test_the_sequence_is_the_same_however_far_it_looks_ahead(tmp_path, monkeypatch):
    sources, shares = write_folder(tmp_path, {"en-de": 900, "en-fr": 70, "de-fr": 5}), [5, 2, 2]
    expected = Plan(sources, shares).take(100)
    monkeypatch.setattr(draws, "_FIRST_AHEAD", 1)
    monkeypatch.setattr(draws, "_MOST_AHEAD", 37)
    assert Plan(sources, shares).take(100) == expected


def test_long_sentences_are_skipped_unless_all_are(tmp_path):
    sources = write_folder(tmp_path, {"en-de": 400})
    source, target = (read_lengths(side, slice(None)) for side in sources[0].sides)
    plan = Plan(sources, [1], LIMITS._replace(longest_source=9, longest_target=8))
    given = {line for batch in plan.take(30) for _, line in batch}
    assert given == set(np.flatnonzero((source <= 9) & (target <= 8)))
    with pytest.raises(DataError, match="None of the first 4,096 pairs has at most 1 source"):
        Plan(sources, [1], LIMITS._replace(longest_source=1))


def test_sources_that_come_go_or_change_leave_the_others_cursors(tmp_path, caplog):
    sources = write_folder(tmp_path, {"en-de": 3000, "en-fr": 3000, "en-cs": 3000})
    before = (plan := Plan(sources, [1, 1, 1])).take(50)
    state = plan.state()
    new, changed = write_folder(tmp_path, {"en-es": 3000, "en-fr": 3000}, seed=1)
    after = Plan([new, changed, sources[0]], [1, 1, 1], state=state).take(50)
    assert "The text of main:en-fr has changed" in caplog.text

    def lines(batches, number):
        return {line for batch in batches for source, line in batch if source == number}

    assert min(len(lines(before, 0)), len(lines(after, 2)), len(lines(after, 0))) > 500
    assert not lines(before, 0) & lines(after, 2)
    assert lines(before, 1) & lines(after, 1)


def test_a_batch_size_needs_no_max_tokens(tmp_path):
    limits = LIMITS._replace(max_tokens=None, max_sentences=7)
    batches = Plan(write_folder(tmp_path, {"en-de": 300}), [1], limits).take(60)
    assert set(map(len, batches)) == {7}


def test_a_row_that_is_wider_than_max_tokens_gets_no_more_tokens(tmp_path):
    sources = write_folder(tmp_path, {"en-de": 300})
    lengths = np.array([read_lengths(side, slice(None)) for side in sources[0].sides])
    batches = Plan(sources, [1], LIMITS._replace(max_tokens=90, rows=Shape(1, 256))).take(20)
    assert max(lengths[:, [n for _, n in batch]].sum(axis=1).max() for batch in batches) <= 90


@pytest.mark.parametrize("pairs", [200, 300, 400])
def test_text_that_is_replaced_during_a_run_is_refused(pairs, tmp_path):
    side, first = write_folder(tmp_path, {"en-de": 300})[0].sides[0], np.zeros(1, int)
    reader, lengths = SentenceReader([side]), read_lengths(side, first)
    write_folder(tmp_path, {"en-de": pairs}, seed=1)
    with pytest.raises(DataError, match="has changed during the run"):
        read_lengths(side, first)
    with pytest.raises(DataError, match="has changed during the run"):
        reader.read(first, first, lengths)
