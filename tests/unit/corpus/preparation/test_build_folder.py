"""From text to a data folder, which is written whole or not at all."""

import pytest

from fsdp_mt.corpus.folder import binarized_pairs
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import read_lines
from tests.support.data_folders import binarized, contents, prepare, report, write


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
