"""The shards of `fairseq-generate` together have each sentence once."""

import pytest

from tests.support.commands import REPO
from tests.support.stock_commands import generate


@pytest.fixture(scope="module")
def sentences(data):
    def of_shard(number, count, batch_size=2):
        model = f"--task fsdp_translation --path {REPO}/tests/fixtures/format_2.pt -s en -t de"
        shard = f"--shard-id {number} --num-shards {count} --batch-size {batch_size}"
        return sorted(generate(f"{data} {model} {shard}"))

    return of_shard


def test_each_sentence_is_in_one_shard_at_any_batch_size(sentences):
    assert sentences(0, 1) == list(range(9))
    assert [sentences(0, 2), sentences(1, 2, batch_size=100)] == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("number", "count", "message"),
    [(2, 2, "below --num-shards 2, not 2"), (9, 10, "Shard 9 has none of the 9 sentences")],
)
def test_a_shard_without_sentences_is_refused(number, count, message, sentences):
    with pytest.raises(SystemExit, match=message):
        sentences(number, count)
