"""The stream's batches, its epochs and its options."""

import itertools
import multiprocessing
import shutil
import threading

import numpy as np
import pytest

from fairseq_plugins.data.streaming.mix_report import report_mix
from fairseq_plugins.data.streaming.stream_iterator import Serving, StreamIterator
from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.batching.shape import Shape
from fsdp_mt.errors import DataError, FsdpMtError
from fsdp_mt.stream.cutting import BatchLimits
from tests.support.runs import OURS, PLUGIN, flags, parse
from tests.support.streams import write_folder, write_side

LIMITS = BatchLimits(200, None, 1, None, 100, 100)
REPLACING = "--lang-tok-replacing-bos-eos"


def config(data, *options):
    return parse(flags(data, data / "unused", PLUGIN, OURS, "--loader stream", *options))


def task_of(data, *options, split="train"):
    from fairseq import tasks

    task = tasks.setup_task(config(data, *options).task)
    task.load_dataset(split, epoch=1)
    return task


def iterator_of(task, limits=LIMITS, **changes):
    given = {"seed": 1, "rank": 0, "ranks": 1, "update_freq": (1,), "num_workers": 0}
    serving = Serving(limits, buffer_size=3, **given | changes)
    return StreamIterator(task.dataset("train"), serving, epoch=1, updates=0)


def batches_of(iterator, count):
    epochs = (iterator.next_epoch_itr() for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(epochs), count))


def sentences(batches):
    """Each as the model gets it, with the side on which it is padded."""
    for batch in batches:
        inputs = batch["net_input"]
        assert inputs["src_lengths"].tolist() == inputs["src_tokens"].ne(1).sum(dim=1).tolist()
        assert batch["ntokens"] == batch["target"].ne(1).sum()
        for rows in zip(inputs["src_tokens"], inputs["prev_output_tokens"], batch["target"]):  # noqa: B905
            yield tuple(tuple(row[row != 1].tolist()) for row in rows)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--encoder-langtok tgt --left-pad-source False --left-pad-target True",
        f"{REPLACING} --lang-pairs de-en,en-fr",
        f"{REPLACING} --keep-source-eos",
    ],
)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_the_sentences_are_those_of_fairseqs_loader(options, split, data):
    def epoch(task):
        iterator = task.get_batch_iterator(
            task.dataset(split), max_tokens=200, max_positions=(99, 99)
        )
        return list(iterator.next_epoch_itr())

    theirs = epoch(task_of(data, options, "--loader fairseq --sampling-method concat", split=split))
    task = task_of(data, options, split=split)
    ours = batches_of(iterator_of(task), 60) if split == "train" else epoch(task)
    assert set(sentences(ours)) == set(sentences(theirs))
    for side in (lambda b: b["net_input"]["src_tokens"], lambda b: b["target"]):
        is_left = [any(side(batch)[:, 0].eq(1).any() for batch in each) for each in (ours, theirs)]
        assert is_left[0] == is_left[1]


@pytest.mark.parametrize(
    ("options", "place"), [("", 1), (REPLACING, 0), (f"{REPLACING} --keep-source-eos", 0)]
)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_tag_is_the_last_symbol_and_starts_the_text(options, place, split, data):
    def read(*more):
        task = task_of(data, options, *more, split=split)
        if split == "train":
            return task, set(sentences(batches_of(iterator_of(task), 60)))
        iterator = task.get_batch_iterator(task.dataset(split), 200, max_positions=(99, 99))
        return task, set(sentences(iterator.next_epoch_itr()))

    (before, plain), (task, tagged) = read(), read("--tagged-corpora main")
    assert task.source_dictionary.symbols == [*before.source_dictionary.symbols, "<tag:main>"]
    tag = len(before.source_dictionary)
    assert tagged == {((*source[:place], tag, *source[place:]), *rest) for source, *rest in plain}


def test_workers_give_the_same_batches_and_end_with_the_iterator(data):
    task, before = task_of(data), set(multiprocessing.active_children())
    expected = [batch["id"].tolist() for batch in batches_of(iterator_of(task), 30)]
    iterator, found = iterator_of(task, num_workers=2), []
    for _ in range(2):
        found += [batch["id"].tolist() for batch in batches_of(iterator, 15)]
        assert len(set(multiprocessing.active_children()) - before) == 2
        iterator.close()
        assert set(multiprocessing.active_children()) <= before
    assert found == expected


@pytest.mark.parametrize(("options", "pairs"), [("", 305), ("--virtual-epoch-size 900", 900)])
def test_an_epoch_is_whole_updates_with_about_its_pairs(options, pairs, data):
    iterator = iterator_of(task_of(data, options), update_freq=(3, 2))
    for epoch, frequency in enumerate([3, 2, 2], 1):
        batches = list(iterator.next_epoch_itr())
        assert (iterator.epoch, iterator.end_of_epoch()) == (epoch, True)
        assert len(batches) % frequency == 0
        assert sum(batch["nsentences"] for batch in batches) == pytest.approx(pairs, rel=0.15)


def test_after_a_change_of_batch_size_the_epoch_and_the_pass_go_on(data):
    task = task_of(data, "--lang-pairs en-de")
    first, second = iterator_of(task), iterator_of(task, LIMITS._replace(max_tokens=100))
    before = batches_of(first, len(first) // 2)
    second.load_state_dict(first.state_dict())
    assert second.iterations_in_epoch / len(second) == pytest.approx(0.5, abs=0.1)
    seen, after = (
        [int(n) for b in each for n in b["id"]] for each in (before, batches_of(second, 40))
    )
    assert len(set(seen)) < 130
    assert len(set(seen + after[:170])) > 215, "all but those that the new pool holds over"


@pytest.mark.parametrize("rows", [None, Shape(4, 64)])
def test_sampled_subwords_spell_the_same_text_within_the_limits(rows, prepared):
    limits = LIMITS._replace(max_tokens=256, rows=rows)

    def read(alpha):
        task, found = task_of(prepared, f"--subword-sampling {alpha}"), {}
        for batch in batches_of(iterator_of(task, limits), 80):
            for grid in (batch["net_input"]["src_tokens"], batch["target"]):
                assert (grid.ne(1).sum() if rows else grid.numel()) <= limits.tokens
            for number, sentence in zip(batch["id"].tolist(), sentences([batch]), strict=True):
                found.setdefault(number, set()).add(sentence)
        return found, task.source_dictionary

    (plain, _), (sampled, dictionary) = read(0), read(0.1)
    assert {len(each) for each in plain.values()} == {1}
    assert sum(len(each) > 1 for each in sampled.values()) > len(sampled) / 2

    def texts(each):
        return {tuple("".join(dictionary[n] for n in row) for row in rows) for rows in each}

    assert all(texts(each) == texts(plain[number]) for number, each in sampled.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loader fairseq --corpus-weights main=1", "--corpus-weights needs the stream"),
        ("--loader fairseq --subword-sampling 0.1", "--subword-sampling needs the stream"),
        ("--loader grain", "--loader can't be 'grain'"),
        ("--subword-sampling -1", "must be at least 0"),
        ("--corpus-weights mian=1", "names the corpus 'mian'.* Did you mean main"),
        ("--corpus-weights main=-1", "gives 'main' the weight '-1'"),
        ("--corpus-weights main=nan", "the weight 'nan'"),
        ("--corpus-weights main", "the weight ''"),
        ("--corpus-weights main=1,main=2", "names the corpus 'main' twice"),
        ("--corpus-weights main=0", "--corpus-weights leaves nothing to read"),
        ("--stages nonsense", "--stages is not JSON"),
        ("--stages []", "--stages takes a list"),
        ("--stages [{},{}]", "Stage 1 of --stages needs a number of updates"),
        ("""--stages '[{"update": 3}]'""", "Did you mean updates"),
        ("""--stages '[{"updates": 3}, {"corpus_weights": {"main": 0}}]'""", "Stage 2 .* nothing"),
        ("--lang-pairs en-de,de-fr", "has no train data for de-fr"),
        ("-s en -t de", "The stream has no --source-lang"),
        ("--truncate-source", "The stream has no --truncate-source"),
        ("--upsample-primary 2", "The stream has no --upsample-primary"),
        ("--virtual-data-size 9", "The stream has no --virtual-data-size"),
        ("--sampling-weights {'main:en-de':1}".replace("'", r"\'"), "has no --sampling-weights"),
        ("--sampling-method RoundRobin", "The stream has no --sampling-method RoundRobin"),
        ("--curriculum 2", "The stream has no --curriculum"),
        ("--dataset-impl lazy", "The stream has no --dataset-impl lazy"),
        ("--use-bmuf", "fairseq's own trainer"),
    ],
)
def test_what_the_stream_cannot_read_is_refused_before_training(options, message, data):
    with pytest.raises(FsdpMtError, match=message):
        check_run(config(data, options))


def test_sampling_needs_a_subword_model(data):
    with pytest.raises(FsdpMtError, match=r"has no spm\.model"):
        task_of(data, "--subword-sampling 0.1")


@pytest.mark.parametrize("loader", ["fairseq", "stream"])
def test_a_dictionary_is_loaded_once(loader, data):
    task = task_of(data, f"--loader {loader}")
    assert len({id(each) for each in task.dicts.values()}) == 1 < len(task.dicts)


def test_batches_stay_within_the_limits_when_a_resumed_run_adds_a_tag(data):
    limits = LIMITS._replace(max_tokens=60, longest_source=8)
    first, second = (iterator_of(task_of(data, o), limits) for o in ("", "--tagged-corpora main"))
    batches_of(first, 1)
    second.load_state_dict(first.state_dict())
    sources = [batch["net_input"]["src_tokens"] for batch in batches_of(second, 20)]
    assert max(source.shape[1] for source in sources) == 8
    assert max(source.numel() for source in sources) <= 60


def test_an_error_in_a_worker_keeps_its_message(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    iterator = iterator_of(task_of(folder, f"{REPLACING} --lang-pairs en-de"), num_workers=1)
    text = folder / "train.en-de.en.bin"
    text.write_bytes(bytes(text.stat().st_size))
    with pytest.raises(DataError, match=r"^A source doesn't end in EOS"):
        batches_of(iterator, 1)


def test_the_thread_starts_before_any_worker_whose_death_could_interrupt_that(data, monkeypatch):
    start, before, workers = threading.Thread.start, set(multiprocessing.active_children()), []

    def count_and_start(thread):
        if thread.name.startswith("stream"):
            workers.append(len(set(multiprocessing.active_children()) - before))
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", count_and_start)
    batches_of(iterator := iterator_of(task_of(data), num_workers=1), 1)
    iterator.close()
    assert workers == [0]


def test_a_batch_may_have_only_empty_sources(tmp_path):
    write_folder(tmp_path, {"en-de": 2})
    write_side(tmp_path / "train.en-de.en", np.array([3, 0], np.int32), np.random.default_rng(0))
    iterator = iterator_of(
        task_of(tmp_path, "--lang-pairs en-de"), LIMITS._replace(max_sentences=1)
    )
    assert {len(source) for source, *_ in sentences(batches_of(iterator, 4))} == {1, 4}


@pytest.mark.parametrize("frequencies", [(4, 1), (1, 4)])
def test_the_reported_passes_follow_a_list_of_update_freq(frequencies, data, tmp_path):
    task = task_of(data, """--lang-pairs en-de --stages '[{"updates": 2}, {}]'""")
    iterator = iterator_of(task, LIMITS._replace(max_tokens=50), update_freq=frequencies)
    report_mix(iterator, max_update=0, max_epoch=3, path=tmp_path / "mix.tsv")
    assert float((tmp_path / "mix.tsv").read_text().split()[-1]) == pytest.approx(3, rel=0.1)


def test_a_source_whose_pairs_are_too_long_is_named(tmp_path, caplog):
    write_folder(tmp_path, {"en-de": 50, "en-fr": 50})
    write_side(tmp_path / "train.en-fr.fr", np.full(50, 101, np.int32), np.random.default_rng(0))
    report_mix(iterator_of(task_of(tmp_path)), max_update=1, max_epoch=0, path=None)
    assert "About 50.00% of the pairs" in caplog.text
    assert "main:en-fr has the most of them" in caplog.text


@pytest.mark.parametrize(("max_epoch", "warns"), [(0, False), (2, True), (3, False)])
def test_too_few_epochs_for_the_last_stage_get_a_warning(max_epoch, warns, data, caplog):
    task = task_of(data, """--virtual-epoch-size 1 --stages '[{"updates": 2}, {}]'""")
    report_mix(iterator_of(task), max_update=0, max_epoch=max_epoch, path=None)
    assert ("ends the run before its last stage" in caplog.text) == warns
