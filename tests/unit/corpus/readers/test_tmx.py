"""TMX: markup, encodings and entities."""

import pytest

from tests.support.corpus_files import PAIRS, tmx


def test_tmx_drops_markup_and_keeps_its_text(preview):
    english = '<bpt i="1">&lt;b></bpt>Hello<ept i="1">&lt;/b></ept>,\n   <hi>wor<!-- x -->ld</hi>'
    german = "<it>x</it>Hallo <ph>&lt;img <sub>alt</sub>></ph><![CDATA[Welt]]>"
    head = '<?xml version="1.0" encoding="UTF-16"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    units = [("En-uS", english), ("DE", german)], [("de-AT", "Tschüss"), ("en", "Bye")]
    assert preview({"c.tmx": tmx(*units, head=head)}) == PAIRS
    head = head.replace("UTF-16", "UTF-8")  # as an editor leaves it
    assert preview({"c.tmx": tmx(*units, head=head).encode("utf-16")}) == PAIRS


@pytest.mark.parametrize("value", ['"expanded"', 'SYSTEM "note.txt"'])
def test_xml_entities_are_neither_expanded_nor_fetched(value, preview):
    content = tmx([("en", "&e;"), ("de", "b")], head=f"<!DOCTYPE tmx [<!ENTITY e {value}>]>")
    with pytest.raises(SystemExit, match=r"declares &e;\. Entities are never expanded"):
        preview({"c.tmx": content, "note.txt": "fetched"})


def test_columns_names_private_codes(preview):
    content = tmx(*([("x-Target", german), ("x-source", english)] for english, german in PAIRS))
    assert preview({"c.tmx": content}, "--columns=en=x-source,de=x-target") == PAIRS
