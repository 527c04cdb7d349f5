"""Reading parallel text, `fsdp-mt prepare`, and the demo's corpus."""

import bz2
import gzip
import json
import lzma
import random
import re

import pytest
import sentencepiece
from fairseq import tasks
from fairseq.data import Dictionary, data_utils, indexed_dataset
from fairseq.options import get_training_parser, parse_args_and_arch

from fsdp_mt.corpus import phrases
from fsdp_mt.corpus.folder import binarized_pairs, prepared_pairs, raw_files
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.preparation import pair_batches
from fsdp_mt.corpus.preparation.subword_sample import quotas
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.text import read_lines
from fsdp_mt.errors import DataError
from fsdp_mt_cli.main import main

LINES = ["Grüße,\u00a0Welt", "", "one\u2028line\x85still", "日本語"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", TEXT.encode()),
        ("no_final_newline", TEXT.rstrip("\n").encode()),
        ("bom", TEXT.encode("utf-8-sig")),
        ("utf16", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("crlf", TEXT.replace("\n", "\r\n").encode()),
        ("cr", TEXT.replace("\n", "\r").encode()),
        ("text.gz", gzip.compress(TEXT.encode())),
        ("text.xz", lzma.compress(TEXT.encode())),
        ("text.bz2", bz2.compress(TEXT.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_lines(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name)) == LINES


def test_a_lone_carriage_return_does_not_end_a_line(tmp_path):
    (tmp_path / "text").write_bytes(b"a\rb\nc\n")
    assert list(read_lines(tmp_path / "text")) == ["a b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin1", "ok\nGrüße\n".encode("latin-1"), "Line 2 of .*latin1 is not UTF-8"),
        ("cut.gz", gzip.compress(TEXT.encode())[:-10], "Can't read .*cut.gz"),
        ("fake.gz", TEXT.encode(), "Can't read .*fake.gz: Not a gzipped file"),
    ],
    ids=["latin1", "cut", "fake"],
)
def test_what_is_not_text_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(read_lines(tmp_path / name))


def write(folder, **files):
    for name, lines in files.items():
        (folder / name.replace("_", ".")).write_text("".join(f"{line}\n" for line in lines))


def prepare(folder, *options):
    main(["prepare", "--pairs=en-de", f"--train={folder}/train", f"--out={folder}/out", *options])


def report(folder):
    return json.loads((folder / "out/report.json").read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def binarized(out, split, language, pair="en-de"):
    dictionary = Dictionary.load(str(out / f"dict.{language}.txt"))
    dataset = data_utils.load_indexed_dataset(str(out / f"{split}.{pair}.{language}"), dictionary)
    subwords = Subwords.load(out / "spm.model")
    assert all(row[-1] == dictionary.eos() for row in dataset)
    return [subwords.decode([dictionary[number] for number in row]) for row in dataset]


def test_text_survives_and_only_training_drops_empty_pairs(tmp_path, capsys):
    unseen = ["1\u202f000\u00a0€", "", "🙂 Ω", "\u00a0<s> <unk>\u00a0"]
    write(tmp_path, train_en=["a cat", " ", "a dog"], train_de=["Katze", "nichts", "Hund"])
    write(tmp_path, dev_en=unseen, dev_de=["x", "y", "z", "w"])
    prepare(tmp_path, f"--valid={tmp_path}/dev.en", "--vocab-size=300")

    assert binarized(tmp_path / "out", "train", "en") == ["a cat", "a dog"]
    assert binarized(tmp_path / "out", "train", "de") == ["Katze", "Hund"]
    assert binarized(tmp_path / "out", "valid", "en") == unseen
    assert list(read_lines(tmp_path / "out/raw/valid.en-de.en")) == unseen
    assert "1 with an empty side dropped" in capsys.readouterr().out
    unknown = report(tmp_path)["unknown_characters"]["en"]["commonest"]
    assert (unknown["🙂"], unknown["\u00a0"], "a" in unknown) == (1, 3, False)


def test_without_valid_some_training_pairs_are_held_out(tmp_path):
    write(
        tmp_path, train_en=[f"e {n}" for n in range(200)], train_de=[f"d {n}" for n in range(200)]
    )
    prepare(tmp_path)
    train, valid = (binarized(tmp_path / "out", split, "en") for split in ("train", "valid"))
    assert len(valid) == 4
    assert sorted(train + valid) == sorted(f"e {n}" for n in range(200))
    assert binarized(tmp_path / "out", "valid", "de") == [line.replace("e", "d") for line in valid]


def test_it_takes_a_subword_model_and_several_corpora(prepared, corpus, tmp_path):
    write(tmp_path, train_en=["e1 e2"], train_de=["d2 d1"])
    prepare(
        tmp_path,
        f"--train={corpus}/train",
        f"--valid={corpus}/valid",
        f"--spm={prepared}/spm.model",
        "--keep=in_valid_or_test",
    )
    assert (tmp_path / "out/spm.model").read_bytes() == (prepared / "spm.model").read_bytes()
    assert binarized(tmp_path / "out", "train", "de") == [
        "d2 d1",
        *read_lines(corpus / "train.en-de.de"),
    ]


def test_validating_on_the_training_text_keeps_it_and_warns(tmp_path, capsys, caplog):
    write(tmp_path, train_en=["a", "b", "c"], train_de=["x", "y", "z"])
    write(tmp_path, test_en=["c"], test_de=["z"])
    prepare(tmp_path, f"--valid={tmp_path}/train", f"--test={tmp_path}/test")
    assert binarized(tmp_path / "out", "train", "en") == ["a", "b"]
    (warning,) = json.loads((tmp_path / "out/report.json").read_text())["warnings"]
    assert "Every training pair of en-de has a sentence that is also in valid" in warning
    assert warning in capsys.readouterr().out
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("german", "options", "message"),
    [
        (["a", "b", "c"], [], r"train\.de has 3 lines but .*train\.en has 2\."),
        (["", ""], [], "too few sentence pairs"),
        (["a" * 40, "b" * 40], [], "Dropped: 2 length_ratio. To keep them, give --keep length_r"),
        (["a", "b"], ["--test=nowhere"], r"no en-de corpus at nowhere\. It needs .*nowhere\.en"),
        (["a", "b"], ["--pairs=en-de,en-it"], "no en-it corpus"),
        (["a", "b"], ["--pairs=en-zh-CN"], "not a language pair"),
        (["a", "b"], ["--vocab-size=100"], "--vocab-size 100 is too small"),
        (["a", "b"], [f"--spm={__file__}"], "not a sentencepiece model"),
    ],
)
def test_a_refusal_leaves_nothing_behind(german, options, message, tmp_path):
    write(tmp_path, train_en=["a", "b"], train_de=german)
    with pytest.raises(SystemExit, match=message):
        prepare(tmp_path, *options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train.de", "train.en"]


def test_an_existing_folder_is_not_overwritten(tmp_path):
    write(tmp_path, train_en=["a", "b"], train_de=["a", "b"])
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", notes=["mine"])
    with pytest.raises(SystemExit, match="exists already"):
        prepare(tmp_path)
    assert (tmp_path / "out/notes").read_text() == "mine\n"


def test_overwrite_replaces_only_a_data_folder_and_only_by_a_whole_one(tmp_path):
    write(tmp_path, train_en=["a", "b"], train_de=["c", "d"])
    prepare(tmp_path)
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="Give --overwrite"):
        prepare(tmp_path)
    with pytest.raises(SystemExit, match="too small"):
        prepare(tmp_path, "--overwrite", "--vocab-size=100")
    with pytest.raises(SystemExit, match="not a data folder"):
        prepare(tmp_path, "--overwrite", f"--out={tmp_path}")
    write(tmp_path / "out/raw", notes=["mine"])
    with pytest.raises(SystemExit, match=r"would remove .*raw/notes"):
        prepare(tmp_path, "--overwrite")
    (tmp_path / "out/raw/notes").unlink()
    assert contents(tmp_path / "out") == before

    prepare(tmp_path, "--overwrite", "--pairs=de-en", f"--spm={tmp_path}/out/spm.model")
    assert binarized_pairs(tmp_path / "out", "train") == {Pair("de", "en")}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "train.de", "train.en"]


def test_d2_a_byte_order_mark_is_no_token(prepared, tmp_path):
    write(tmp_path, train_en=["\ufeffe1 e2", "e3"], train_de=["d2 d1", "d3"])
    write(tmp_path, dev_en=["e4"], dev_de=["d4"])
    prepare(tmp_path, f"--valid={tmp_path}/dev", f"--spm={prepared}/spm.model")
    assert binarized(tmp_path / "out", "train", "en") == ["e1 e2", "e3"]


def test_d3_unequal_line_counts_are_refused_before_subwords_are_trained(tmp_path):
    write(tmp_path, train_en=["a", "b"], train_de=["c", "d"], test_en="xyz", test_de="x")
    with pytest.raises(SystemExit, match=r"test\.de has 1 lines but .*test\.en has 3\."):
        prepare(tmp_path, f"--test={tmp_path}/test", "--vocab-size=1")


FAIR = [
    ("The committee will publish its findings next week.", "委员会将于下周公布结果。"),
    ("OK", "Einverstanden"),
    ("OK", "Gut"),
]
FAULTY = {
    "empty": ("nothing", "\u00a0"),
    "too_long": ("long " * 250, "lang " * 250),
    "length_ratio": ("This one has lost nearly all of its translation.", "@@"),
    "duplicate": ("OK ", "Gut"),
    "in_valid_or_test": ("Another source", "Cafe\u0301"),
}


@pytest.mark.parametrize("off", [None, *FAULTY])
def test_each_filter_drops_whole_pairs_and_can_be_turned_off(off, prepared, tmp_path, capsys):
    train = [*FAIR, *FAULTY.values()]
    test = [("x", "Café"), ("", "y"), ("z" * 2000, "w"), ("x", "Café")]
    for name, pairs in {"train": train, "test": test}.items():
        english, german = zip(*pairs, strict=True)
        write(tmp_path, **{f"{name}_en": english, f"{name}_de": german})
    options = [f"--{split}={tmp_path}/test" for split in ("valid", "test")]
    options += [f"--keep={off}"] if off else []
    capsys.readouterr()
    prepare(tmp_path, *options, f"--spm={prepared}/spm.model", "--json")

    assert json.loads(capsys.readouterr().out) == report(tmp_path)
    entry = report(tmp_path)["splits"]["train"]["en-de"]
    assert entry["dropped"] == {reason: int(reason != off) for reason in FAULTY}
    assert entry["first_dropped"]["too_long"] == ([] if off == "too_long" else [5])
    kept = [*FAIR, *([FAULTY[off]] if off else [])]
    assert (entry["read"], entry["kept"]) == (len(train), len(kept))
    for side, language in enumerate(("en", "de")):
        assert binarized(tmp_path / "out", "train", language) == [p[side].strip() for p in kept]
        assert binarized(tmp_path / "out", "test", language) == [pair[side] for pair in test]


def test_the_thresholds_are_flags(tmp_path):
    write(tmp_path, train_en=["a" * 21, "b" * 20, "c" * 15, "d"], train_de=["e" * 21, *"fgh"])
    prepare(tmp_path, "--max-length=20", "--max-ratio=1.5")
    rows = report(tmp_path)["splits"]["train"]["en-de"]["first_dropped"]
    assert (rows["too_long"], rows["length_ratio"]) == ([1], [2])


def test_no_held_out_or_test_sentence_is_trained_on_in_any_direction(tmp_path):
    rng = random.Random(0)
    for pair in ("en-de", "de-en", "fr-en"):  # the same sentences, each corpus in its own order
        numbers = rng.sample(range(200), 200)
        for code in pair.split("-"):
            write(tmp_path, **{f"train_{pair}_{code}": [f"{code} {n}" for n in numbers]})
    (tmp_path / "test.csv").write_text("en,de,fr\nen 7,x,y\nz,w,fr 8\n")
    prepare(tmp_path, "--pairs=en-de,de-en,fr-en", f"--test={tmp_path}/test.csv")

    def sentences(split):
        names = [path.name.split(".") for path in (tmp_path / "out").glob(f"{split}.*.idx")]
        return {s for _, p, code, _ in names for s in binarized(tmp_path / "out", split, code, p)}

    assert len(sentences("valid")) > 12
    assert len(sentences("train")) > 550
    assert not sentences("train") & (sentences("valid") | sentences("test"))


def test_a_multi_parallel_corpus_holds_the_same_rows_out_of_every_direction(tmp_path):
    rows = "".join(f"e{n},d{n},f{n}\n" for n in range(200))
    (tmp_path / "train").write_text(f"en,de,fr\n{rows}")
    prepare(tmp_path, "--pairs=en-de,fr-en,de-fr")
    assert [entry["kept"] for entry in report(tmp_path)["splits"]["train"].values()] == [196] * 3


def test_one_set_of_files_serves_both_directions_in_fairseq(prepared, corpus, tmp_path):
    prepare(corpus, "--pairs=en-de,de-en", f"--spm={prepared}/spm.model", f"--out={tmp_path}")
    both = [Pair("en", "de"), Pair("de", "en")]
    assert not list(tmp_path.glob("*.de-en.*"))
    assert prepared_pairs(tmp_path) == both
    assert binarized_pairs(tmp_path, "train") == set(both)

    flags = "--task translation_multi_simple_epoch --arch transformer --lang-pairs en-de,de-en"
    flags += " --max-source-positions 99 --max-target-positions 99"
    task = tasks.setup_task(
        parse_args_and_arch(get_training_parser(), [str(tmp_path), *flags.split()])
    )
    loaded = dict(task.data_manager.load_split_datasets("valid", training=True)[0])
    subwords, symbols = Subwords.load(tmp_path / "spm.model"), task.source_dictionary
    for pair in both:
        dataset = loaded[f"main:{pair}"]
        rows = [(dataset[n]["source"], dataset[n]["target"]) for n in range(len(dataset))]
        texts = [tuple(subwords.decode([symbols[n] for n in side]) for side in row) for row in rows]
        assert texts == list(ParallelText(raw_files(tmp_path, "valid", pair))) != []


def test_a_users_model_gives_the_bytes_that_fairseq_writes(tmp_path, capsys):
    lines = ["the cat sat", "a 🙂🙂 dog Ω", "", "that cat"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat", "a dog"]),
        model_prefix=tmp_path / "own",
        vocab_size=30,
        hard_vocab_limit=False,
        user_defined_symbols="<pad>",
        minloglevel=2,
    )
    write(tmp_path, train_en=["cat"], train_de=["dog"], dev_en=lines, dev_de=lines)
    prepare(tmp_path, f"--valid={tmp_path}/dev", f"--spm={tmp_path}/own.model")
    assert "become <unk>" in capsys.readouterr().out
    assert report(tmp_path)["unknown_characters"]["en"]["commonest"] == {"🙂": 2, "Ω": 1}

    dictionary = Dictionary.load(str(tmp_path / "out/dict.en.txt"))
    builder = indexed_dataset.make_builder(str(tmp_path / "stock.bin"), "mmap", len(dictionary))
    for pieces in Subwords.load(tmp_path / "own.model").encode(lines):
        builder.add_item(dictionary.encode_line(" ".join(pieces), add_if_not_exist=False))
    builder.finalize(str(tmp_path / "stock.idx"))
    for suffix in ("bin", "idx"):
        ours = (tmp_path / f"out/valid.en-de.en.{suffix}").read_bytes()
        assert ours == (tmp_path / f"stock.{suffix}").read_bytes()


def test_neither_workers_nor_batches_change_a_byte(corpus, tmp_path, monkeypatch):
    options = ["--pairs=en-de,en-fr", f"--test={corpus}/test", "--sample-size=200"]
    prepare(corpus, *options, "--workers=1", f"--out={tmp_path}/one")
    monkeypatch.setattr(pair_batches, "_PAIRS", 7)
    prepare(corpus, *options, "--workers=2", f"--out={tmp_path}/two")
    assert contents(tmp_path / "one") == contents(tmp_path / "two") != {}


def test_the_temperature_gives_a_small_language_more_pieces(tmp_path):
    assert quotas({"en": 1600, "de": 100}, 1, 10**6) == {"en": 1600, "de": 100}
    assert quotas({"en": 1600, "de": 100}, 4, 300) == {"en": 200, "de": 100}
    rng = random.Random(0)

    def text(letters, count):
        words = ["".join(rng.choices(letters, k=5)) for _ in range(150)]
        return [" ".join(rng.choices(words, k=6)) for _ in range(count)]

    write(tmp_path, train_en=text("abcdefgh", 1000), train_de=text("ijklmnop", 1000))
    write(tmp_path, small_en=text("abcdefgh", 60), small_ru=text("бгджзилф", 60))
    tokens = []
    for temperature in (1, 5):
        options = ["--pairs=en-de,en-ru", "--vocab-size=500", f"--temperature={temperature}"]
        prepare(tmp_path, f"--train={tmp_path}/small", "--overwrite", *options)
        tokens.append(report(tmp_path)["splits"]["train"]["en-ru"]["tokens"]["ru"])
    assert tokens[1] < 0.8 * tokens[0]


def test_the_demos_phrases_are_distinct_translated_and_varied(tmp_path):
    phrases.write_corpus(tmp_path, {"train": 900, "test": 100})
    text = {
        language: [
            line
            for split in ("train", "test")
            for line in read_lines(tmp_path / f"{split}.{language}")
        ]
        for language in ("en", *phrases.TARGETS)
    }
    assert len(set(text["en"])) == 1000
    for language in phrases.TARGETS:
        assert all(a != b for a, b in zip(text["en"], text[language], strict=True))
    assert not any(re.search("[a-z]", line) for line in text["ru"] + text["ja"])
    assert sum(bool(re.match(r"\d{3} [a-z]", line)) for line in text["en"]) > 20
