"""Which files a PATH stands for, and which directions they serve."""

import json

import pytest

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from tests.support.corpus_files import ROWS, tmx


def test_d1_a_lone_carriage_return_keeps_pairs_aligned(preview):
    files = {"c.en": "a\rb\nc\nd\ne\n", "c.de": "A\nC\nD\rd\nE\n"}
    assert preview(files) == [("a b", "A"), ("c", "C"), ("d", "D d"), ("e", "E")]


def test_files_named_by_language_and_every_direction(preview):
    files = {"a,1.txt": "one\ntwo\n\n", "b.txt": "eins\nzwei\n", "c.txt": "一\n二\n"}
    path = "en=a,1.txt,de=b.txt,zh-CN=c.txt"
    shown = preview(files, "--pairs=en-de,zh-en", "--limit=1", path=path)
    assert shown == [("one", "eins"), ("一", "one")]
    assert preview({}, path=path) == [("one", "eins"), ("two", "zwei")]


def test_a_pair_in_a_files_name_is_not_a_language_and_a_region(preview):
    with pytest.raises(SystemExit, match="no en-de corpus at c"):
        preview({"c.en-de": ROWS, "c.de-en": ROWS}, path="c")


def test_two_codes_of_one_language_keep_their_own_text(preview):
    lines = '{"en": "a", "sr": "b"}\n{"en": "c", "sh": "d"}\n'
    assert preview({"both.jsonl": lines}, "--pairs=en-sr,sh-en") == [("a", "b"), ("d", "c")]
    assert preview({}, "--pairs=en-sr", path="both.jsonl") == [("a", "b"), ("c", "d")]

    preview({"one.en": "a", "one.sr": "b", "two.en": "c", "two.sh": "d"}, "--pairs=en-sr")
    found = find_corpora(["one", "two"], ReadOptions(parse_pairs("en-sr,en-sh")))
    assert [list(map(list, corpora)) for corpora in found.values()] == [
        [[("a", "b")]],
        [[("c", "d")]],
    ]


def write_corpora(folder, form, labels):
    """A PATH for each label, with one pair whose target is that label."""
    for label in labels:
        stem = folder / f"corpus{labels.index(label)}"
        files = {
            "tmx": {".tmx": tmx([("en", "a"), (label, label)])},
            "jsonl": {".jsonl": json.dumps({"en": "a", label: label})},
            "csv": {".csv": f"en,{label}\na,{label}\n"},
        }.get(form, {".en": "a", f".{label}": label})
        for suffix, text in files.items():
            stem.with_suffix(suffix).write_text(text)
        paths = {"prefix": str(stem), "named": f"en={stem}.en,{label}={stem}.{label}"}
        yield paths.get(form, f"{stem}.{form}")


@pytest.mark.parametrize("form", ["tmx", "jsonl", "csv", "prefix", "named"])
@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ("en-pt,en-pt_BR", [["pt", "pt-PT"], ["pt-BR"]]),
        ("en-fr,fr_CA-en", [["French"], ["FRA-ca"]]),
        ("en-zh,en-zh_TW", [["zh"], ["zh-Hant-TW"]]),
        ("en-zh,en-zho_Hant", [["zh", "zh-CN"], ["zh-TW"]]),
    ],
)
def test_text_serves_only_the_closest_variety(form, pairs, expected, tmp_path):
    paths = list(write_corpora(tmp_path, form, [label for each in expected for label in each]))
    found = find_corpora(paths, ReadOptions(parse_pairs(pairs)))
    assert [
        [text for corpus in corpora for row in corpus for text in row if text != "a"]
        for corpora in found.values()
    ] == expected


def test_varieties_in_one_file_are_kept_apart(preview):
    files = {"c.tmx": tmx(*([("en", "a"), (code, code)] for code in ("pt", "pt-BR", "pt-PT")))}

    def targets(pairs):
        return [target for _, target in preview(files, f"--pairs={pairs}")]

    assert targets("en-pt,en-pt_BR") == ["pt", "pt-PT", "pt-BR"]
    assert targets("en-pt_BR,en-pt_PT") == ["pt-BR", "pt-PT"]
    assert targets("en-pt_BR") == ["pt", "pt-BR"]


def test_a_variety_without_text_of_its_own_is_refused(preview):
    files = {"c.en": "a", "c.pt": "b", "c.de": "c"}
    with pytest.raises(SystemExit, match=r"no en-pt_BR corpus.* --pairs has pt and pt_BR"):
        preview(files, "--pairs=en-pt,en-pt_BR", path="c")
    assert preview({}, "--pairs=en_US-pt,en_GB-de", path="c") == [("a", "b"), ("a", "c")]
    twice = "en=c.en,pt=c.pt,pt_BR=c.pt"
    assert preview({}, "--pairs=en-pt,en-pt_BR", path=twice) == [("a", "b")] * 2
