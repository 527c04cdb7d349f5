"""JSON whose records aren't one to a line."""

import json
import tracemalloc

import pytest

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.tabular.json_documents import read_json
from tests.support.corpus_files import PAIRS

# ijson complains as it is collected, unless it was closed.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

RECORDS = [{"id": [1, {}], "en": english, "de": german} for english, german in PAIRS]
FORMS = {
    "one line": json.dumps(RECORDS),
    "indented": json.dumps([{"translation": record} for record in RECORDS], indent=2),
    "windows": json.dumps(RECORDS, indent=1, ensure_ascii=False)
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "joined": "".join(f"\ufeff{json.dumps([record])}\n" for record in RECORDS),
    "wrapped": json.dumps({"version": "1", "data": RECORDS}),
    "wrapped and indented": json.dumps({"rows": RECORDS, "count": 2}, indent=2),
    "from jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines with arrays": "\n".join(json.dumps({**record, "data": [{}]}) for record in RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_layout_gives_its_pairs(form, preview):
    assert preview({"c.json": FORMS[form]}) == preview({"c.txt": FORMS[form]}) == PAIRS


def test_values_are_read_as_in_json_lines(preview, caplog):
    content = '[\n{"a": 3.10, "b": null},\n{"a": "x"},\n{"b": "y\\nz",\n"a": 7}]'
    assert preview({"c.jsonl": content}, "--columns=en=a,de=b") == [("3.10", ""), ("7", "y z")]
    assert "left out: 1, the first in line 3" in caplog.text


def test_an_array_is_streamed_whatever_its_length(preview):
    records = [{"en": "a" * 900_000, "de": "b"}] * 12
    assert len(preview({"c.json": json.dumps(records)})) == 12
    assert preview({"c.json": json.dumps(RECORDS)[:-9]}, "--limit=1") == PAIRS[:1]


def test_memory_does_not_grow_with_an_array(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps([{"en": "a" * 20_000, "de": "b"}] * 400))
    records = read_json(path, ReadOptions([Pair("en", "de")]))
    next(records)
    tracemalloc.start()
    try:
        assert sum(1 for _ in records) == 399
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


BROKEN = {
    "Line 3 of c.json is not valid JSON: Unexpected symbol ']'": '[\n{"en": "a", "de": "b"},\n]',
    "Line 2 of c.json is not valid JSON: Incomplete": '[\n{"en": "a", "de": "b"}\n',
    r"Line 1 of c.json is not valid JSON: Invalid \\escape": r'[{"en": "\x"}]',
    "Line 2 of c.json is not a JSON object": '[\n["a", "b"]]',
    "Line 2 of c.json is not UTF-8": '[\n{"en": "ü"}]'.encode("latin-1"),
    "has the key 'de' twice": '[{"en": "a", "de": "b", "de": "c"}]',
    r"U\+D83D in its en": r'[{"en": "\ud83d", "de": "b"}]',
    "deeper than the limit of 100": '[{"en": ' + "[" * 100_000,
    "beyond the limit of 10,000,000": '[{"en": "' + "a" * 10_100_000,
    "It has no records": "[]",
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview):
    with pytest.raises(SystemExit, match=message):
        preview({"c.json": BROKEN[message]})
