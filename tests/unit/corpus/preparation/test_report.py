"""The report as text."""

import itertools

from tests.support.data_folders import prepare, write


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
