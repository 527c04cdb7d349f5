"""The references that a direction gets, and the tokenizer that scores it."""

import shutil

import pytest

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


@pytest.mark.parametrize(
    ("tokenizer", "codes"),
    [
        ("char", "th tha TH th_TH tha_Thai Thai lo lao_Laoo km_KH khm my_MM mya bur shn_Mymr shn"),
        ("char", "bo bod tib dz dzo_Tibt ii jav_Java pli_Thai"),
        ("zh", "zh zho chi cmn zh_TW zho_Hant zh_classical Chinese yue yue_Hant wuu lzh nan gan"),
        ("13a", "en de_DE en_XX vi jv jav_Latn hi ar nan_Latn zh_Latn ja_Latn tgt"),
    ],
)
def test_any_code_of_a_language_gets_the_tokenizer_of_its_script(tokenizer, codes):
    signatures = {code: score(["a"], ["a"], code).signature for code in codes.split()}
    assert [code for code, text in signatures.items() if f"tok:{tokenizer}|" not in text] == []


def test_thai_with_one_wrong_word_scores_high():
    assert score(["ฉันชอบดื่มกาแฟร้อนในตอนเช้า"], ["ฉันชอบดื่มกาแฟร้อนในตอนเย็น"], "th").bleu > 80
