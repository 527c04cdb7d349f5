"""Reading parallel text, `fsdp-mt prepare`, and the demo's corpus."""

import bz2
import gzip
import lzma
import re

import pytest
from fairseq.data import Dictionary, data_utils

from fsdp_mt.corpus import phrases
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


def binarized(out, split, language):
    dictionary = Dictionary.load(str(out / f"dict.{language}.txt"))
    dataset = data_utils.load_indexed_dataset(str(out / f"{split}.en-de.{language}"), dictionary)
    subwords = Subwords.load(out / "spm.model")
    assert all(row[-1] == dictionary.eos() for row in dataset)
    return [subwords.decode([dictionary[number] for number in row]) for row in dataset]


def test_text_survives_and_only_training_drops_empty_pairs(tmp_path, capsys):
    unseen = ["1\u202f000\u00a0€", "", "🙂 Ω"]
    write(tmp_path, train_en=["a cat", " ", "a dog"], train_de=["Katze", "nichts", "Hund"])
    write(tmp_path, dev_en=unseen, dev_de=["x", "y", "z"])
    prepare(tmp_path, f"--valid={tmp_path}/dev.en", "--vocab-size=300")

    assert binarized(tmp_path / "out", "train", "en") == ["a cat", "a dog"]
    assert binarized(tmp_path / "out", "train", "de") == ["Katze", "Hund"]
    assert binarized(tmp_path / "out", "valid", "en") == unseen
    assert list(read_lines(tmp_path / "out/raw/valid.en-de.en")) == unseen
    assert "1 with an empty side dropped" in capsys.readouterr().out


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


@pytest.mark.parametrize(
    ("german", "options", "message"),
    [
        (["a", "b", "c"], [], r"train\.de has 3 lines but .*train\.en has 2\."),
        (["", ""], [], "too few sentence pairs"),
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
