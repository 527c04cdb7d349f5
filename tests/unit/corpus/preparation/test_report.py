"""The report as text."""

import itertools

import sentencepiece

from tests.support.data_folders import prepare, report, write


def test_counts_are_aligned_and_characters_stay_as_they_are(tmp_path, capsys):
    words = ["".join(letters) for letters in itertools.product("abcdefghijk", repeat=3)]
    write(tmp_path, train_en=[*words, ""], train_de=[*words, "a"], dev_en=["0"], dev_de=["a"])
    prepare(tmp_path, f"--valid={tmp_path}/dev", "--vocab-size=300")
    assert capsys.readouterr().out.splitlines()[:5] == [
        "train en-de 1,331 pairs kept of 1,332",
        "                1 with an empty side dropped (first: pair 1,332)",
        "valid en-de     1 pairs",
        "Unknown characters, which are spelt in bytes:",
        "    en 1 (1 distinct): 0",
    ]


def test_characters_that_normalization_loses_are_named(tmp_path, capsys):
    german = ["Auf\u200clage", "Schilf\u200cinsel\x01", "\ufb01x\xa0und u\u0308ber"]
    write(tmp_path, train_en=["edition", "reed island", "fast and over"], train_de=german)
    write(tmp_path, dev_en=["a\u200bb"], dev_de=["c"])
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "train.en",
        model_prefix=tmp_path / "nfkc",
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    prepare(tmp_path, f"--valid={tmp_path}/dev", f"--spm={tmp_path}/nfkc.model")
    lost = {"en": {"U+200B": 1}, "de": {"U+200C": 2, "U+0001": 1}}
    assert report(tmp_path)["lost_characters"] == lost
    assert "    de 2 U+200C ZERO WIDTH NON-JOINER" in capsys.readouterr().out.splitlines()

    prepare(tmp_path, f"--valid={tmp_path}/dev", "--overwrite")  # our own subwords lose nothing
    assert report(tmp_path)["lost_characters"] == {}
    assert "Lost" not in capsys.readouterr().out
