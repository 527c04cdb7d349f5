"""Parquet files, and folders of them."""

import gzip
import json

import pyarrow
import pytest

from fsdp_mt.corpus import compression
from tests.support.corpus_files import PAIRS, parquet, tarred, zipped

FLAT = [{"de": german, "en": english} for english, german in PAIRS]
NESTED = [{"id": 1, "translation": row} for row in FLAT]
LISTS = [
    {"translation": {"language": list(row), "translation": list(row.values())}} for row in FLAT
]
TEXT = pyarrow.string()


def renamed(*names):
    return parquet([dict(zip(names, pair, strict=True)) for pair in PAIRS])


FORMS = {
    "flat": parquet([{"id": 1, "sound": [b"\xff"], **row} for row in FLAT], row_group_size=1),
    "struct": parquet([*NESTED, {"id": 2, "translation": None}], compression="zstd"),
    "map": parquet(
        [{"translation": list(row.items())} for row in [*FLAT, {}]],
        pyarrow.schema({"translation": pyarrow.map_(TEXT, TEXT)}),
    ),
    "lists": parquet(LISTS),
    "bytes and categories": parquet(
        FLAT,
        pyarrow.schema({"en": pyarrow.dictionary(pyarrow.int8(), TEXT), "de": pyarrow.binary()}),
    ),
    "flattened": renamed("translation.en", "translation.de"),
    "roles": renamed("source", "target"),
    "codes at the end": renamed("sentence_eng_Latn", "sentence_deu_Latn"),
    "compressed": gzip.compress(parquet(FLAT)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_layout_gives_its_pairs(form, preview):
    assert preview({"c.parquet": FORMS[form]}) == PAIRS
    assert preview({"download": FORMS[form]}) == PAIRS


def test_json_lines_take_hugging_faces_lists_too(preview):
    assert preview({"c.jsonl": "\n".join(map(json.dumps, LISTS))}) == PAIRS


@pytest.mark.parametrize("columns", ["en=text,de=translation", "en=1,de=2"])
def test_columns_by_name_or_number(columns, preview):
    assert preview({"c.parquet": renamed("text", "translation")}, f"--columns={columns}") == PAIRS
    with pytest.raises(SystemExit, match="It has en, fr"):
        preview({"c.parquet": renamed("en", "fr")}, f"--columns={columns}")


def test_numbers_are_text_and_nulls_are_empty(preview):
    rows = [{"en": 7, "de": float("nan")}, {"en": None, "de": 2.5}]
    assert preview({"c.parquet": parquet(rows)}) == [("7", ""), ("", "2.5")]


def test_a_data_sets_shards_are_read_by_split(preview, caplog):
    files = {f"de-en/train-0000{n}-of-00002.parquet": parquet([NESTED[n]]) for n in (0, 1)}
    files |= {"README.md": "# Toy", "dataset_infos.json": "{\n}", ".gitattributes": "*"}
    assert preview({"c.zip": zipped(files)}) == preview({"c.tar": tarred(files)}) == PAIRS
    assert preview(files, path="de-en") == PAIRS
    assert caplog.text == ""
    with pytest.raises(SystemExit, match="several splits"):
        preview({"de-en/validation-00000-of-00001.parquet": parquet(NESTED)}, path="de-en")
    assert preview({}, path="de-en/train-*") == PAIRS


CHECKED = parquet(FLAT, compression=None, write_page_checksum=True)
BROKEN = {
    "Can't read c.parquet as Parquet: .* magic bytes": parquet(FLAT)[:-9],
    "as Parquet: .*CRC": CHECKED.replace(b"Welt", b"Geld"),
    "Row 2 of c.parquet has a list for de": parquet([{"en": "a", "de": x} for x in (None, ["b"])]),
    r"Row 1 of c.parquet has U\+DCFF": parquet([{"en": "a", "de": b"\xff"}]),
    "It has text, label": renamed("text", "label"),
    "unpacks to more than 500,000 bytes": gzip.compress(bytes(600_000)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_named(message, preview, monkeypatch):
    monkeypatch.setattr(compression, "ALWAYS_ALLOWED", 500_000)
    with pytest.raises(SystemExit, match=message):
        preview({"c.parquet": BROKEN[message]})
