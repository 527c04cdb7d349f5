"""The references that a direction gets, and the tokenizer that scores it."""

import shutil

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.scoring import score
from fsdp_mt.scoring.references import find_references


def test_a_third_language_joins_two_only_where_its_text_is_the_same(prepared, tmp_path):
    shutil.copytree(prepared / "raw", tmp_path / "raw")
    english = tmp_path / "raw/test.en-fr.en"
    english.write_text("".join(reversed(english.read_text().splitlines(keepends=True))))
    assert set(map(str, find_references(tmp_path, "test"))) == {"en-de", "de-en", "en-fr", "fr-en"}
    assert Pair("de", "fr") in find_references(tmp_path, "valid")


def test_text_without_spaces_is_not_scored_as_one_word():
    assert "tok:zh" in score(["我有一只猫"], ["我有一只狗"], "zh_CN").signature
    assert score(["今日はとても良い天気ですね"], ["今日はとても良い天気ですよ"], "ja").bleu > 50
