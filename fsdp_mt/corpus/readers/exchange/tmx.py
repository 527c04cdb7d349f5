"""TMX, the exchange format of translation memories."""

import functools
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fsdp_mt.corpus.readers.exchange.xml_stream import XML_LANG, elements, name_of, sentence
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Record
from fsdp_mt.corpus.text import error_at

_CODES = dict.fromkeys(["bpt", "ept", "it", "ph", "ut"], "")  # the original document's markup


def read_tmx(path: Path, options: ReadOptions) -> Iterator[Record]:
    relabel = functools.lru_cache(1024)(lambda labels: options.relabel(labels, path))
    for unit in elements(path, "tu"):
        variants = list(unit.iterchildren("{*}tuv"))
        # Before version 1.3, the attribute was plain lang.
        labels = tuple(tuv.get(XML_LANG) or tuv.get("lang") or "" for tuv in variants)
        yield unit.sourceline, relabel(labels), [_segment(path, tuv) for tuv in variants]


def _segment(path: Path, variant: etree._Element) -> str:
    segments = list(variant.iterchildren("{*}seg"))
    if len(segments) > 1:
        raise error_at(path, variant.sourceline, "has a <tuv> with several <seg>. TMX allows one.")
    return sentence(path, segments[0], lambda code: _CODES.get(name_of(code))) if segments else ""
