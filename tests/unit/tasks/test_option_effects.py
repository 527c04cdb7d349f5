"""Each option of the task has its effect on the training data."""

import collections
import dataclasses
import shutil

import pytest
from fairseq import tasks

from fairseq_plugins.tasks.task_options import FsdpTranslationConfig
from tests.support.runs import PLUGIN, parse

TOKENS = "--encoder-langtok src --decoder-langtok"
WEIGHTS = '{"main:en-de": 1, "main:en-fr": 3}'
MINED = """--extra-data '{"mined": "DATA"}' --extra-lang-pairs '{"mined": "de-en"}'"""
SIZED = "--virtual-data-size 400 --sampling-method"


class Run:
    """A task and an epoch of its batches. Rows are lists of symbols."""

    def __init__(self, command, split="train", epoch=1, **options):
        cfg = parse(f"{command} --task fsdp_translation {PLUGIN} --arch transformer")
        self.task = task = tasks.setup_task(cfg.task)
        task.load_dataset(split, combine=True)
        self.iterator = self.iterator_of(split, epoch, **options)
        self.batches = [batch for batch in self.iterator.next_epoch_itr() if batch]
        self.sources = self.rows(task.source_dictionary, lambda b: b["net_input"]["src_tokens"])
        self.targets = self.rows(task.target_dictionary, lambda b: b["target"])
        self.inputs = self.rows(
            task.target_dictionary, lambda b: b["net_input"]["prev_output_tokens"]
        )
        self.symbols = task.target_dictionary.symbols

    def iterator_of(self, split, epoch, **options):
        task = self.task
        options |= {"max_positions": task.max_positions(), "ignore_invalid_inputs": True}
        return task.get_batch_iterator(task.dataset(split), 100, epoch=epoch, **options)

    def rows(self, dictionary, pick):
        return [
            [dictionary[n] for n in row] for each in self.batches for row in pick(each).tolist()
        ]

    @property
    def counts(self):
        """Of the targets in de, fr and en."""
        initials = collections.Counter(
            next(w[0] for w in row if w[0] in "dfe") for row in self.targets
        )
        return [initials[initial] for initial in "dfe"]


def at(rows, place):
    return {[word for word in row if word != "<pad>"][place] for row in rows}


def longest(rows):
    return max(map(len, rows))


# The field, a command, what to look at, and its value.
EFFECTS = [
    ("data", "", lambda r: r.counts, [230, 75, 0]),
    ("lang_pairs", "--lang-pairs en-fr,de-en", lambda r: r.counts, [0, 75, 230]),
    ("source_lang target_lang", "-s fr -t en", lambda r: r.counts, [0, 0, 75]),
    ("langs", "--langs fr,de,en", lambda r: r.symbols[-3:], ["__fr__", "__de__", "__en__"]),
    ("lang_dict", "--lang-dict DATA/langs.txt", lambda r: r.task.langs, ["en", "fr", "de"]),
    (
        "source_dict",
        "--source-dict DATA/upper.txt",
        lambda r: {w[0] for w in at(r.sources, 0)},
        {"E"},
    ),
    (
        "target_dict",
        "--target-dict DATA/upper.txt",
        lambda r: {w[0] for w in at(r.targets, 0)},
        {"D", "F"},
    ),
    ("fixed_dictionary", "--fixed-dictionary DATA/upper.txt", lambda r: r.symbols[4], "E0"),
    ("extra_symbols", "--extra-symbols x,y", lambda r: r.symbols[-5:-3], ["x", "y"]),
    ("encoder_langtok", "--encoder-langtok tgt", lambda r: at(r.sources, 0), {"__de__", "__fr__"}),
    ("decoder_langtok", "--decoder-langtok", lambda r: at(r.targets, 0), {"__de__", "__fr__"}),
    ("lang_tok_style", f"{TOKENS} --lang-tok-style mbart", lambda r: at(r.sources, 0), {"[en]"}),
    (
        "lang_tok_replacing_bos_eos",
        f"{TOKENS} --lang-tok-replacing-bos-eos",
        lambda r: at(r.sources, -1) | at(r.inputs, 0),
        {"__en__", "__de__", "__fr__"},
    ),
    (
        "keep_source_eos",
        f"{TOKENS} --lang-tok-replacing-bos-eos --keep-source-eos",
        lambda r: at(r.sources, -2),
        {"</s>"},
    ),
    (
        "langtoks langtoks_specs",
        """--langtoks '{"main": ("src.mined", None)}' --langtoks-specs main,mined""",
        lambda r: at(r.sources, 0),
        {"__en_mined__"},
    ),
    ("enable_lang_ids", "--enable-lang-ids", lambda r: "tgt_lang_id" in r.batches[0], True),
    ("sampling_method virtual_data_size", f"{SIZED} uniform", lambda r: r.counts, [200, 200, 0]),
    (
        "sampling_temperature",
        f"{SIZED} temperature --sampling-temperature 0.5",
        lambda r: r.counts[1] in (38, 39),
        True,
    ),
    (
        "sampling_weights",
        f"{SIZED} concat --sampling-weights '{WEIGHTS}'",
        lambda r: r.counts,
        [100, 300, 0],
    ),
    (
        "sampling_weights_from_file",
        f"{SIZED} concat --sampling-weights-from-file DATA/weights.json",
        lambda r: r.counts,
        [100, 300, 0],
    ),
    ("virtual_epoch_size", "--virtual-epoch-size 50", lambda r: len(r.sources), 50),
    ("extra_data extra_lang_pairs", MINED, lambda r: r.counts, [230, 75, 230]),
    (
        "enable_reservsed_directions_shared_datasets",
        "--lang-pairs en-de,de-en --enable-reservsed-directions-shared-datasets",
        lambda r: (
            r.task.dataset("train").datasets[0].src is r.task.dataset("train").datasets[1].tgt
        ),
        True,
    ),
    ("max_source_positions", "--max-source-positions 5", lambda r: longest(r.sources), 5),
    ("max_target_positions", "--max-target-positions 5", lambda r: longest(r.targets), 5),
    (
        "left_pad_source",
        "--left-pad-source False",
        lambda r: any(row[-1] == "<pad>" for row in r.sources),
        True,
    ),
    (
        "left_pad_target",
        "--left-pad-target True",
        lambda r: any(row[0] == "<pad>" for row in r.targets),
        True,
    ),
]
ELSEWHERE = {
    **dict.fromkeys(("truncate_source", "upsample_primary", "train_subset"), "below"),
    "keep_inference_langtok": "test_decoding_options.py",
    "path": "test_decoding_options.py",
    "load_alignments": "test_unused_options.py, test_collation.py",
    "dataset_impl": "test_collation.py",
    "loader": "test_stream_loader.py",
    "subword_sampling": "test_stream.py",
    **dict.fromkeys(("corpus_weights", "stages"), "test_corpora.py"),
    "tagged_corpora": "test_stream_loader.py, test_corpora.py, test_tags.py",
    "eval_bleu": "test_validation_scores.py",
    "eval_bleu_args": "test_decoding_options.py, test_validation_scores.py",
}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = shutil.copytree(data, tmp_path_factory.mktemp("effects") / "data")
    (folder / "upper.txt").write_text((folder / "dict.txt").read_text().upper())
    (folder / "weights.json").write_text(WEIGHTS)
    return lambda options, **more: Run(f"DATA {options}".replace("DATA", str(folder)), **more)


@pytest.mark.parametrize(
    ("options", "look", "expected"), [pytest.param(*e[1:], id=e[0]) for e in EFFECTS]
)
def test_an_option_has_its_effect(options, look, expected, run):
    assert look(run(options)) == expected


def test_no_option_lacks_a_test():
    tested = {name for names, *_ in EFFECTS for name in names.split()} | ELSEWHERE.keys()
    # fairseq's manager stores the seed and never reads it. The iterator gets common.seed.
    assert {field.name for field in dataclasses.fields(FsdpTranslationConfig)} - tested == {
        "_name",
        "seed",
    }


def test_the_primary_part_is_upsampled(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for path in folder.glob("valid.en-de.*"):
        shutil.copy(path, folder / path.name.replace("valid", "train1"))
    assert Run(f"{folder} --upsample-primary 2").counts == [2 * 230 + 13, 75, 0]


def test_the_training_subset_is_the_one_that_is_sampled(run):
    assert run(f"{SIZED} uniform --train-subset valid", split="valid").counts == [200, 200, 0]


@pytest.mark.parametrize(
    "tokens",
    [
        "",
        TOKENS,
        f"{TOKENS} --lang-tok-replacing-bos-eos",
        f"{TOKENS} --lang-tok-replacing-bos-eos --keep-source-eos",
        "--enable-reservsed-directions-shared-datasets",
    ],
)
def test_truncation_skips_no_source_and_cuts_no_target(tokens, run):
    found = run(f"--lang-pairs en-de,de-en --truncate-source --max-source-positions 5 {tokens}")
    assert (found.counts, longest(found.sources)) == ([230, 0, 230], 5)
    assert longest(row for row in found.targets if row[1].startswith("e")) >= 10


def test_a_weight_without_a_corpus_gets_a_warning(run, caplog):
    run(f"--lang-pairs en-de --sampling-weights '{WEIGHTS}'")
    assert "names main:en-fr, which the run lacks" in caplog.text


@pytest.mark.parametrize("method", ["concat", "RoundRobin"])
def test_grouped_shuffling_gives_the_ranks_neighbouring_batches(method, run):
    iterators = [
        run(
            f"--sampling-method {method}", num_shards=2, shard_id=rank, grouped_shuffling=True
        ).iterator
        for rank in range(2)
    ]
    place = {batch[0]: number for number, batch in enumerate(iterators[0].frozen_batches)}
    first, second = ([place[b[0]] for b in each.batch_sampler.batches] for each in iterators)
    assert first != sorted(first)
    assert second == [number + 1 for number in first]


def test_round_robin_makes_each_epochs_batches_anew(run):
    found = run("--sampling-method RoundRobin")
    later = found.iterator_of("train", epoch=2, seed=5)
    assert [list(b) for b in later.frozen_batches] != [
        list(b) for b in found.iterator.frozen_batches
    ]
