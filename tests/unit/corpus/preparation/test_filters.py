"""The filters of training pairs."""

import json

import pytest

from tests.support.data_folders import binarized, prepare, report, write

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
