"""Holding pairs out, and keeping validation and test text out of training."""

import json
import random

from tests.support.data_folders import binarized, prepare, report, write


def test_without_valid_some_training_pairs_are_held_out(tmp_path):
    write(
        tmp_path, train_en=[f"e {n}" for n in range(200)], train_de=[f"d {n}" for n in range(200)]
    )
    prepare(tmp_path)
    train, valid = (binarized(tmp_path / "out", split, "en") for split in ("train", "valid"))
    assert len(valid) == 4
    assert sorted(train + valid) == sorted(f"e {n}" for n in range(200))
    assert binarized(tmp_path / "out", "valid", "de") == [line.replace("e", "d") for line in valid]


def test_validating_on_the_training_text_keeps_it_and_warns(tmp_path, capsys, caplog):
    write(tmp_path, train_en=["a", "b", "c"], train_de=["x", "y", "z"])
    write(tmp_path, test_en=["c"], test_de=["z"])
    prepare(tmp_path, f"--valid={tmp_path}/train", f"--test={tmp_path}/test")
    assert binarized(tmp_path / "out", "train", "en") == ["a", "b"]
    (warning,) = json.loads((tmp_path / "out/report.json").read_text())["warnings"]
    assert "Every training pair of en-de has a sentence that is also in valid" in warning
    assert warning in capsys.readouterr().out
    assert warning in caplog.text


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
