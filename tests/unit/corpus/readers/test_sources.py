"""Which files a PATH stands for, and which directions they serve."""

import pytest

from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from tests.support.corpus_files import ROWS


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
