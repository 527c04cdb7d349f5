"""TMX, the exchange format of translation memories."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fsdp_mt.corpus.compression import open_bytes
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Record
from fsdp_mt.corpus.text import error_at, marked_encoding
from fsdp_mt.errors import DataError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original document's markup
_NO_ENTITIES = "Entities are never expanded. Write the characters themselves."


def read_tmx(path: Path, options: ReadOptions) -> Iterator[Record]:
    relabel = functools.lru_cache(1024)(lambda labels: options.relabel(labels, path))
    for unit in _units(path):
        variants = list(unit.iterchildren("{*}tuv"))
        # Before version 1.3, the attribute was plain lang.
        labels = tuple(tuv.get(_XML_LANG) or tuv.get("lang") or "" for tuv in variants)
        yield unit.sourceline, relabel(labels), [_segment(path, tuv) for tuv in variants]


def _units(path: Path) -> Iterator[etree._Element]:
    """Each <tu>, which is forgotten afterwards. libxml2 refuses nesting past 256 levels."""
    encoding = _true_encoding(path)
    with open_bytes(path) as file:
        units = etree.iterparse(
            file,
            tag="{*}tu",
            encoding=encoding,
            resolve_entities=False,
            load_dtd=False,
            no_network=True,
            remove_comments=True,
            remove_pis=True,
        )
        try:
            for number, (_, unit) in enumerate(units):
                if number == 0:
                    _refuse_declared_entities(path, unit)
                yield unit
                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
        except etree.XMLSyntaxError as error:
            # The exception itself may tell of a later error that follows from the first.
            first = next(iter(units.error_log.filter_from_errors()), None)
            line, cause = (first.line, first.message) if first else (error.lineno, error.msg)
            cause = re.sub(r",? (use|try|see) (XML_PARSE|xmlCtxt).*", "", cause.strip())
            raise error_at(path, max(line, 1), f"can't be read as XML: {cause}.") from None


def _true_encoding(path: Path) -> str | None:
    """Editors change a file's encoding and leave its declaration. None means to believe it."""
    with open_bytes(path) as file:
        start = file.read(200)
    if marked_encoding(start) == "utf-8" or re.match(rb"(?i)<\?xml[^>]*utf-?16", start):
        return "utf-8"
    return None


def _refuse_declared_entities(path: Path, unit: etree._Element) -> None:
    declarations = unit.getroottree().docinfo.internalDTD
    if declarations is not None and (entities := declarations.entities()):
        raise DataError(f"The DOCTYPE of {path} declares &{entities[0].name};. {_NO_ENTITIES}")


def _segment(path: Path, variant: etree._Element) -> str:
    segments = list(variant.iterchildren("{*}seg"))
    if len(segments) > 1:
        raise error_at(path, variant.sourceline, "has a <tuv> with several <seg>. TMX allows one.")
    lines = _text(path, segments[0]).split("\n") if segments else []
    return " ".join(filter(None, (line.strip(" \t") for line in lines)))  # without indentation


def _text(path: Path, element: etree._Element) -> str:
    parts = [element.text or ""]
    for child in element:
        if child.tag is etree.Entity:
            raise error_at(path, element.sourceline, f"has {child.text}. {_NO_ENTITIES}")
        if child.tag.rpartition("}")[2] not in _CODES:
            parts.append(_text(path, child))
        parts.append(child.tail or "")
    return "".join(parts)
