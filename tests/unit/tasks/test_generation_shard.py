"""The shards of `fairseq-generate` together have each sentence once."""

import pytest

from fsdp_mt.errors import OptionError
from tests.support.commands import REPO
from tests.support.runs import PLUGIN, parse_flags


@pytest.fixture(scope="module")
def sentences(data):
    from fairseq import tasks
    from fairseq.dataclass import utils

    command = (
        f"{data} {PLUGIN} --task fsdp_translation -s en -t de "
        f"--path {REPO}/tests/fixtures/format_2.pt"
    )
    cfg = utils.convert_namespace_to_omegaconf(parse_flags(command, "get_generation_parser"))

    def of_shard(number, count, batch_size=2):
        cfg.dataset.shard_id, cfg.dataset.num_shards = number, count
        task = tasks.setup_task(cfg.task)
        task.load_dataset("test")
        iterator = task.get_batch_iterator(
            task.dataset("test"), max_sentences=batch_size, max_positions=task.max_positions()
        )
        return sorted(int(i) for batch in iterator.next_epoch_itr(False) for i in batch["id"])

    return of_shard


def test_each_sentence_is_in_one_shard_at_any_batch_size(sentences):
    assert sentences(0, 1) == list(range(9))
    assert [sentences(0, 2), sentences(1, 2, batch_size=100)] == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("number", "count", "message"),
    [(2, 2, "below --num-shards 2, not 2"), (9, 10, "Shard 9 has none of the 9 sentences")],
)
def test_a_shard_without_sentences_is_refused(number, count, message, sentences):
    with pytest.raises(OptionError, match=message):
        sentences(number, count)
