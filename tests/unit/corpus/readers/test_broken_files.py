"""What can't be read is refused with the file, the line and the cause."""

import pytest
from backports import zstd

from fsdp_mt.corpus.text import LONGEST_LINE
from tests.support.corpus_files import ROWS, tmx

UNIT = [("en", "a"), ("de", "b")]
NESTED = '{{"en": "a", "de": "b", "x": {}}}'.format
REFUSALS = [
    ("c.tsv", "en\tde\na\tb\nc\td\te\n", r"Line 3 of c\.tsv has 3 cells, but the table has 2"),
    ("c.tsv", "en\tde\na\tb\nc d\n", "Line 3 of c.tsv ends before its de cell"),
    ("c.csv", "en,de,note\na,b,\nc,d,\nOh, no,Nein,\n", "Line 4 of c.csv has 4 cells"),
    ("c.csv", 'en,de\na,b\n"c,d\ne,f\n', "Line 3 of c.csv has a quote that doesn't enclose"),
    ("c.csv", "a,b;c\nd,e;f\n", "Line 1 of c.csv .* as well at commas as at semicolons"),
    ("c.tsv", "a\tb\tc\n", "Line 1 of c.tsv is no header .* 3 columns of text"),
    ("c.tsv", "en\tde\ta\tb\nen\tde\tc\td\n", "is no header .* 4 columns of text"),
    ("c.tsv", "Translation\tEnglish\na\tb\n", "looks like a header, but names only one"),
    ("c.tsv", "en\tfr\na\tb\n", "no en-de corpus at c.tsv. It has en, fr"),
    ("c.en-fr.tsv", "a\tb\n", "no en-de corpus at c.en-fr.tsv. It has en, fr"),
    ("c.txt", "Well, one language\nYes, only one\n", "doesn't start a table"),
    ("c.tsv", "", "It has no records"),
    ("c.tsv", "en\tde\na\tü\n".encode("latin-1"), "Line 2 of c.tsv is not UTF-8"),
    ("c.tsv", "en\tde\na\tb\n".encode("utf-16-le"), "Line 1 of c.tsv is not UTF-8"),
    ("c.tsv.zst", zstd.compress(ROWS.encode())[:-3], "Can't read c.tsv.zst: .* ended before"),
    ("c.tsv", "en\tde\n" + "a" * (LONGEST_LINE + 1), "Line 2 of c.tsv is longer than the limit"),
    ("c.jsonl", '\n{"en": "a", "de": "b"\n', "Line 2 of c.jsonl is not valid JSON"),
    ("c.jsonl", '["a", "b"]', "Line 1 of c.jsonl is not a JSON object"),
    ("c.jsonl", '{"en": "a", "de": ["b"]}', "has a list for de"),
    ("c.jsonl", '{"en": "a", "de": "b", "de": "c"}', "has the key 'de' twice"),
    ("c.jsonl", r'{"en": "\ud83d", "de": "b"}', r"U\+D83D in its en"),
    ("c.jsonl", NESTED("[" * 100 + "]" * 100), "nested deeper than the limit of 100"),
    ("c.jsonl", NESTED("[" * 100_000), "nested deeper than the limit of 100"),
    ("c.tmx", tmx(UNIT, [("en", "a & b"), ("de", "c")]), "Line 4 of c.tmx can't be read as XML"),
    ("c.tmx", tmx(UNIT, UNIT)[:-20], "can't be read as XML"),
    ("c.tmx", tmx(UNIT, [*UNIT, ("de", "c")]), "Line 4 of c.tmx has de and de"),
    ("c.tmx", tmx([("en", "<hi>" * 300 + "</hi>" * 300), ("de", "b")]), "depth in document"),
    ("c.tmx", tmx([("en", "&nbsp;"), ("de", "b")], head='<!DOCTYPE tmx SYSTEM "x">'), "nbsp"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_is_ambiguous_or_broken_is_named(name, content, message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({name: content})
