"""What all formats in XML share: declared encodings, and no entities."""

import random
import re

import pytest

from tests.support.corpus_writers import tmx_memory, wmt_xml, xliff_1, xliff_2

each_writer = pytest.mark.parametrize("write", [tmx_memory, xliff_1, xliff_2, wmt_xml])


def body(write, pairs):
    (text,) = write(pairs, random.Random(0)).values()
    return re.sub(r"<\?xml.*\?>", "", text)


@each_writer
@pytest.mark.parametrize(
    ("encoding", "text"), [("windows-1252", "„Tür“ €"), ("KOI8-R", "Дверь"), ("Shift_JIS", "表")]
)
def test_the_declared_encoding_is_read(write, encoding, text, preview):
    pairs = [("a", text), ("b", text)]
    content = f'<?xml version="1.0" encoding="{encoding}"?>{body(write, pairs)}'
    assert preview({"c.xml": content.encode(encoding, "xmlcharrefreplace")}) == pairs


@each_writer
@pytest.mark.parametrize(
    ("doctype", "message"),
    [
        ('[<!ENTITY e SYSTEM "note.txt">]', "declares &e;"),
        ('[<!ENTITY d "dd"><!ENTITY e "&d;&d;&d;">]', "declares &d;"),
        ('SYSTEM "note.dtd"', "has &e;"),
    ],
)
def test_entities_are_neither_expanded_nor_fetched(write, doctype, message, preview):
    text = body(write, [("a", "§"), ("b", "c")]).replace("§", "&e;")
    files = {
        "c.xml": f"<!DOCTYPE x {doctype}>{text}",
        "note.txt": "x",
        "note.dtd": '<!ENTITY e "x">',
    }
    with pytest.raises(SystemExit, match=f"{message}. Entities are never expanded"):
        preview(files)
