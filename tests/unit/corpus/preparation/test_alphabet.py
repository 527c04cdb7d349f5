"""Characters that get a piece although sentencepiece would take them for too rare."""

import random

import pytest

from fsdp_mt.corpus.subwords import Subwords
from tests.support.data_folders import prepare, report, write

DIGITS = "0123456789\u0663\u0967\uff15"  # with an Arabic, a Devanagari and a wide one
BASIC = '?!,"\\Q\u201e\u061f\u20ac'


def corpus(folder, rare, lines=3000):
    """So much common text that `rare` is far below the 0.05% that sentencepiece leaves out."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdef", k=9)) for _ in range(40)]
    en, de = ([" ".join(draw.choices(words, k=12)) for _ in range(lines)] for _ in range(2))
    de[7] += f" {rare}"
    write(folder, train_en=en, train_de=de, dev_en=["a 7\u0669"], dev_de=["b"])
    return f"--valid={folder}/dev"


def pieces(folder):
    return set(Subwords.load(folder / "out/spm.model").pieces())


@pytest.mark.parametrize("sample", [[], ["--sample-size=20"]])
def test_digits_punctuation_and_letters_in_use_get_pieces(sample, tmp_path):
    valid = corpus(tmp_path, DIGITS + BASIC + "\xc4" * 10 + "\xa0" * 10 + "\xd6" * 9 + "\x01" * 10)
    prepare(tmp_path, valid, "--vocab-size=400", *sample)
    assert {*DIGITS, *BASIC, "\xc4", "\xa0"} <= pieces(tmp_path)
    unknown = report(tmp_path)["unknown_characters"]
    assert {code: each["commonest"] for code, each in unknown.items()} == {
        "en": {"\u0669": 1},
        "de": {"\x01": 10, "\xd6": 9},
    }


@pytest.mark.parametrize(("size", "kept"), [(282, DIGITS), (270, "")])
def test_a_small_vocabulary_still_trains_and_says_what_it_needs(size, kept, tmp_path, capsys):
    valid = corpus(tmp_path, DIGITS + BASIC)
    prepare(tmp_path, valid, f"--vocab-size={size}")
    assert pieces(tmp_path) & {*DIGITS, *BASIC} == {*kept}
    needed = 4 + 256 + len(f" abcdef{DIGITS}{BASIC}")
    assert f"spelt in bytes. Give at least {needed}." in capsys.readouterr().out
