"""XLIFF 1.2 and 2, the files that translation tools hand to each other."""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fsdp_mt.corpus.readers.exchange.xml_stream import XML_LANG, elements, name_of, sentence
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import UNTRANSLATED, Record
from fsdp_mt.corpus.text import error_at

_Segment = tuple[etree._Element, etree._Element | None]  # the source, and its translation if any

_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}  # the document's markup
_NOT_TRANSLATED = {"new", "needs-translation", "initial"}  # the target is a copy, or out of date
_PO_HEADER = "x-gettext-domain-header"


def read_xliff(path: Path, options: ReadOptions) -> Iterator[Record]:
    label = functools.lru_cache(1024)(
        lambda *codes: options.label_sides(("source", "target"), codes, path)
    )
    text = functools.partial(sentence, path, stand_in=functools.partial(_stand_in, path))
    # Trados puts the whole original document into the header.
    for unit in elements(path, "trans-unit", "unit", huge_text=True):
        if _inherited(unit, "translate") == "no" or unit.get("restype") == _PO_HEADER:
            continue
        source_code = _inherited(unit, "source-language", "srcLang")
        target_code = _inherited(unit, "target-language", "trgLang")
        segments = _segments_of_2(unit) if name_of(unit) == "unit" else _segments_of_1(unit)
        for source, target in segments:
            codes = _language(source) or source_code, _language(target) or target_code
            texts = text(source), "" if target is None else text(target)
            labels = label(*codes) if texts[1] else (codes[0], UNTRANSLATED)
            yield source.sourceline, labels, texts


def _segments_of_1(unit: etree._Element) -> Iterator[_Segment]:
    """Its segments if both sides mark them, and otherwise the whole unit."""
    source, target = unit.find("{*}source"), unit.find("{*}target")
    if target is not None and target.get("state") in _NOT_TRANSLATED:
        target = None
    sources, targets = _marked(unit.find("{*}seg-source")), _marked(target)
    if sources and targets:
        translations = {mark.get("mid", n): mark for n, mark in enumerate(targets)}
        yield from ((mark, translations.get(mark.get("mid", n))) for n, mark in enumerate(sources))
    elif source is not None:
        yield source, target


def _marked(side: etree._Element | None) -> list[etree._Element]:
    return [] if side is None else side.findall(".//{*}mrk[@mtype='seg']")


def _segments_of_2(unit: etree._Element) -> Iterator[_Segment]:
    for segment in unit.iterchildren("{*}segment"):
        if (source := segment.find("{*}source")) is not None:
            is_translated = segment.get("state") not in _NOT_TRANSLATED
            yield source, segment.find("{*}target") if is_translated else None


def _inherited(unit: etree._Element, *attributes: str) -> str:
    holders = (unit, *unit.iterancestors())
    return next(filter(None, (each.get(name) for each in holders for name in attributes)), "")


def _language(text: etree._Element | None) -> str | None:
    """The one that a <source> or <target> gives itself, and so its segments."""
    if text is not None and name_of(text) == "mrk":
        text = next(text.iterancestors("{*}seg-source", "{*}target"))
    return None if text is None else text.get(XML_LANG)


def _stand_in(path: Path, inline: etree._Element) -> str | None:
    name = name_of(inline)
    if name == "cp":  # a character that XML doesn't allow
        digits = inline.get("hex", "")
        if not re.fullmatch(r"[\dA-Fa-f]{1,6}", digits) or int(digits, 16) > sys.maxunicode:
            raise error_at(path, inline.sourceline, f"has a <cp> for {digits!r}, no code point.")
        return chr(int(digits, 16))
    if name in _CODES:
        return "\n" if inline.get("ctype") == "lb" or inline.get("subType") == "xlf:lb" else ""
    return "" if inline.get("mtype") == "x-sdl-deleted" else None  # a tracked change in Trados
