"""Collation of whole batches, against fairseq's own, which goes sentence by sentence."""

import contextlib
import itertools
import logging
import pickle
import random
import shutil
from unittest import mock

import pytest
import torch
from fairseq import data as stock
from fairseq import tasks
from fairseq.data import indexed_dataset

from fairseq_plugins.data.collation import BatchCollater
from fairseq_plugins.tasks import translation
from fsdp_mt.errors import DataError
from tests.support.runs import PLUGIN, parse

PAD, EOS, WORDS = 1, 2, 30
TOKENS = "--encoder-langtok src --decoder-langtok"
REPLACING = f"{TOKENS} --lang-tok-replacing-bos-eos"
TRUNCATING = "--truncate-source --max-source-positions 5"
VIRTUAL = "--sampling-method temperature --virtual-epoch-size 150 --virtual-data-size 400"
MINED = (
    """--extra-data '{"mined": "DATA"}' --extra-lang-pairs '{"mined": "fr-en"}' """
    "--langtoks-specs main,mined"
)
# As fairseq's preprocessing never writes them, but its datasets take them.
ODD_SENTENCES = [[EOS], [EOS, EOS, 7, EOS, 8, EOS, EOS], [EOS, EOS]]


def write(prefix, sentences, impl="mmap", vocabulary=WORDS):
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl, vocabulary)
    for sentence in sentences:
        builder.add_item(torch.tensor(sentence))
    builder.finalize(f"{prefix}.idx")


def make_data(folder, sizes, impl="mmap"):
    rng = random.Random(0)
    for number, (prefix, size) in enumerate(sizes.items()):
        for language in prefix.split(".")[1].split("-"):
            rows = [[*rng.choices(range(4, WORDS), k=rng.randint(1, 6)), EOS] for _ in range(size)]
            vocabulary = (WORDS, 100_000, 2**33)[number % 3]  # which sets the file's dtype
            write(folder / f"{prefix}.{language}", rows + ODD_SENTENCES, impl, vocabulary)
            words = "".join(f"w{word} 1\n" for word in range(4, WORDS))
            (folder / f"dict.{language}.txt").write_text(words)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"train.en-de": 120, "train1.en-de": 20, "train2.en-de": 9, "train.en-fr": 50}
    sizes |= {"valid.en-de": 40, "valid.en-fr": 25, "test.en-de": 30}
    return make_data(tmp_path_factory.mktemp("collation"), sizes)


def load(folder, options="", split="train", tagged=True):
    command = f"DATA --task fsdp_translation {PLUGIN} --arch transformer"
    command += f" --lang-pairs en-de,en-fr,de-en {options}"
    task = tasks.setup_task(parse(command.replace("DATA", str(folder))).task)
    if tagged:
        add_criterion(task)
    task.load_dataset(split, combine=True)
    return task


def add_criterion(task):
    with mock.patch.object(tasks.FairseqTask, "build_criterion"):
        task.build_criterion(None)


def iterator(task, split="train", **options):
    return task.get_batch_iterator(task.dataset(split), **{"max_tokens": 500} | options)


def epochs(task, split="train", count=1, **options):
    return [
        list(iterator(task, split, epoch=epoch, **options).next_epoch_itr())
        for epoch in range(1, count + 1)
    ]


def stock_epochs(*args, **options):
    """Those of fairseq's own classes."""
    with mock.patch.object(translation, "vectorize"):
        return epochs(*args, **options)


@contextlib.contextmanager
def only_whole_batches():
    error = AssertionError("A sentence was fetched on its own.")
    with mock.patch.object(stock.MMapIndexedDataset, "__getitem__", side_effect=error):
        yield


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_identical(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def check(folder, options, split="train", count=1, **batching):
    expected = stock_epochs(load(folder, options, split), split, count, **batching)
    assert all(expected)
    with only_whole_batches():
        assert_identical(epochs(load(folder, options, split), split, count, **batching), expected)


@pytest.mark.parametrize(("split", "count"), [("train", 4), ("valid", 1)])
@pytest.mark.parametrize(
    "options",
    [
        "",
        f"{TOKENS} --sampling-method temperature --enable-lang-ids",
        f"{TOKENS} --left-pad-source False --left-pad-target True",
        f"{TOKENS} {TRUNCATING} --upsample-primary 3",
        f"{TOKENS} {TRUNCATING} --enable-reservsed-directions-shared-datasets",
        f"{TOKENS} {VIRTUAL}",
        f"{TOKENS} {MINED}",
        f"{TOKENS} --sampling-method RoundRobin",
        f"{REPLACING} --enable-lang-ids --sampling-method uniform",
        f"{REPLACING} --left-pad-source False {VIRTUAL} --upsample-primary 2",
        f"{REPLACING} --keep-source-eos {TRUNCATING}",
        f"{REPLACING} {MINED}",
        "--decoder-langtok --lang-tok-replacing-bos-eos",
    ],
)
def test_batches_are_fairseqs(options, split, count, folder):
    check(folder, options, split, count)


@pytest.mark.parametrize("options", [TOKENS, REPLACING])
def test_batches_for_generation_are_fairseqs(options, folder):
    check(folder, f"{options} -s en -t de", "test")


def test_a_split_may_have_no_targets(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["test.en-de.de.idx"])
    check(tmp_path, f"{TOKENS} -s en -t de", "test")


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_rank_may_get_one_sentence_or_none(split, folder):
    task = load(folder, split=split)
    ranks = len(task.dataset(split)) - 1
    check(folder, "", split, max_sentences=1, num_shards=ranks, shard_id=1)


def test_padding_within_a_sentence_is_not_counted(tmp_path):
    make_data(tmp_path, {"train.en-de": 0})
    for language in ("en", "de"):
        write(tmp_path / f"train.en-de.{language}", [[5, PAD, PAD, EOS], [5, 6, EOS], [PAD, EOS]])
    check(tmp_path, f"--lang-pairs en-de {TOKENS}")


@pytest.mark.parametrize("options", [TOKENS, REPLACING])
def test_a_batch_of_many_directions_reads_only_their_files(options, tmp_path):
    pairs = ["-".join(pair) for pair in itertools.permutations("abcdefg", 2)]
    make_data(tmp_path, {f"train.{pair}": 2 for pair in pairs})
    options += f" --lang-pairs {','.join(pairs)}"
    check(tmp_path, options)
    dataset = iterator(load(tmp_path, options)).dataset
    indices = [0, len(dataset) - 1, 1]
    expected = dataset.collater([dataset[index] for index in indices])
    for side in (dataset.batch_collater._source, dataset.batch_collater._target):
        side._files[1:-1] = [None] * (len(pairs) - 2)
    assert_identical(dataset.collater(dataset.__getitems__(indices)), expected)


def test_tags_reach_an_iterator_that_is_older_than_the_criterion(folder):
    task = load(folder, tagged=False)
    batches = iterator(task)
    add_criterion(task)
    with only_whole_batches():
        actual = list(batches.next_epoch_itr())
    assert_identical([actual], stock_epochs(load(folder)))
    assert max(batch["id"].max() for batch in actual) > len(batches.dataset)


def test_samples_can_still_be_fetched_one_by_one(folder):
    batches = iterator(load(folder, REPLACING))
    dataset, indices = batches.dataset, batches.frozen_batches[0]
    samples = dataset.__getitems__(indices)
    assert_identical(batches.first_batch, dataset.collater(samples))
    assert_identical(dataset.collater(list(samples[2:9])), dataset.collater(samples[2:9]))


@pytest.mark.parametrize(
    ("options", "split", "kind"),
    [
        ("", "train", stock.SampledMultiDataset),
        (VIRTUAL, "train", stock.SampledMultiEpochDataset),
        ("", "valid", stock.ConcatDataset),
    ],
)
def test_a_pickled_dataset_keeps_its_type_and_its_fast_path(options, split, kind, folder):
    batches = iterator(load(folder, options, split), split)
    dataset, collate = pickle.loads(pickle.dumps((batches.dataset, batches.collate_fn)))
    assert isinstance(dataset, kind)
    with only_whole_batches():
        actual = collate(dataset.__getitems__(batches.frozen_batches[0]))
    assert_identical(actual, batches.first_batch)


def test_no_memory_is_added_for_each_sentence(tmp_path):
    def added_bytes(size):
        (data := tmp_path / f"{size:05}").mkdir()
        task = load(make_data(data, {"train.en-de": size}), "--lang-pairs en-de")
        before = len(pickle.dumps(task.dataset("train")))
        return len(pickle.dumps(iterator(task).dataset)) - before

    assert added_bytes(2000) - added_bytes(10) < 50


def test_a_source_without_the_eos_to_replace_is_refused(tmp_path):
    make_data(tmp_path, {"train.en-de": 0})
    write(tmp_path / "train.en-de.en", [[5, EOS], [5, 6], [EOS]])
    with pytest.raises(DataError, match="doesn't end in EOS"):
        epochs(load(tmp_path, f"--lang-pairs en-de {REPLACING}"))


class Reversed(stock.PrependTokenDataset):
    def __getitem__(self, index):
        return super().__getitem__(index).flip(0)


def reverse_sources(task):
    pair = task.dataset("train").datasets[0].dataset
    pair.src = Reversed(pair.src)


def truncate_after_the_token(task):
    pair = task.dataset("train").datasets[0].dataset
    pair.src = stock.TruncateDataset(stock.PrependTokenDataset(pair.src, 5), 3)


def remove_eos(task):
    task.dataset("train").datasets[0].dataset.remove_eos_from_source = True


def wrap_the_whole(task):
    task.datasets["train"] = stock.ConcatDataset([task.dataset("train")])


@pytest.mark.parametrize(
    ("impl", "options", "edit", "reason"),
    [
        ("cached", "--sampling-method concat", None, "IndexedCachedDataset"),
        ("lazy", "--dataset-impl lazy", None, "IndexedDataset"),
        ("mmap", "--load-alignments", None, "alignments"),
        ("mmap", "", reverse_sources, "Reversed"),
        ("mmap", "", truncate_after_the_token, "TruncateDataset"),
        ("mmap", "", remove_eos, "remove_eos_from_source"),
        ("mmap", "", wrap_the_whole, "SampledMultiDataset"),
    ],
)
def test_other_data_keeps_fairseqs_path_and_says_so_once(
    impl, options, edit, reason, tmp_path, caplog
):
    make_data(tmp_path, {"valid.en-de": 20, "train.en-de": 20}, impl)
    split = "train" if impl == "mmap" else "valid"  # fairseq can't prefetch for a sampled dataset
    write(tmp_path / "train.align.en-de", [[0, 0]] * 23, impl)
    ours, theirs = (load(tmp_path, f"--lang-pairs en-de {options}", split) for _ in range(2))
    if edit:
        iterator(ours)  # what it found then must not outlast the edit
        edit(ours)
        edit(theirs)
    with caplog.at_level(logging.INFO), mock.patch.object(BatchCollater, "__call__") as fast:
        assert_identical(epochs(ours, split, 2), stock_epochs(theirs, split, 2))
    fast.assert_not_called()
    (record,) = (r for r in caplog.records if "sentence by sentence" in r.message)
    assert record.levelno == logging.INFO
    assert reason in record.message
