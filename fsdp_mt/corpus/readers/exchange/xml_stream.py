"""Streams the elements of an XML file, without its DTD and its entities."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from fsdp_mt.corpus.compression import open_bytes
from fsdp_mt.corpus.text import error_at, marked_encoding
from fsdp_mt.errors import DataError

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

# What stands in the text for an inline element, or None for the element's own text.
StandIn = Callable[[etree._Element], str | None]

_DEEPEST = 256  # libxml2's own limit, which `huge_text` lifts
_NO_ENTITIES = "Entities are never expanded. Write the characters themselves."


def elements(path: Path, *names: str, huge_text: bool = False) -> Iterator[etree._Element]:
    """Those with these names, in any namespace. Each is forgotten when the next is asked for.

    With `huge_text`, other elements may hold more than libxml2's limit of 10 MB.
    """
    _refuse_declared_entities(path)
    for element in _parse(path, tag=[f"{{*}}{name}" for name in names], huge_tree=huge_text):
        yield element
        element.clear()
        for done in (element, *element.iterancestors()):
            while done.getprevious() is not None:
                del done.getparent()[0]


def name_of(element: etree._Element) -> str:
    return element.tag.rpartition("}")[2]


def sentence(path: Path, element: etree._Element, stand_in: StandIn = lambda _: None) -> str:
    """Its text, on one line and without indentation."""
    lines = _text(path, element, stand_in, depth=0).split("\n")
    return " ".join(filter(None, (line.strip(" \t") for line in lines)))


def _text(path: Path, element: etree._Element, stand_in: StandIn, depth: int) -> str:
    if depth > _DEEPEST:
        problem = f"is nested deeper than the limit of {_DEEPEST} levels."
        raise error_at(path, element.sourceline, problem)
    parts = [element.text or ""]
    for child in element:
        if child.tag is etree.Entity:
            raise error_at(path, element.sourceline, f"has {child.text}. {_NO_ENTITIES}")
        text = stand_in(child)
        parts.append(_text(path, child, stand_in, depth + 1) if text is None else text)
        parts.append(child.tail or "")
    return "".join(parts)


def _refuse_declared_entities(path: Path) -> None:
    """Before the body is parsed, and under all of libxml2's limits."""
    root = next(_parse(path, events=["start"]))
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and (entities := declarations.entities()):
        raise DataError(f"The DOCTYPE of {path} declares &{entities[0].name};. {_NO_ENTITIES}")


def _parse(path: Path, **settings: Any) -> Iterator[etree._Element]:
    encoding = _true_encoding(path)
    with open_bytes(path) as file:
        events = etree.iterparse(
            file,
            encoding=encoding,
            resolve_entities=False,
            load_dtd=False,
            no_network=True,
            remove_comments=True,
            remove_pis=True,
            **settings,
        )
        try:
            yield from (element for _, element in events)
        except etree.XMLSyntaxError as error:
            # The exception itself may tell of a later error that follows from the first.
            first = next(iter(events.error_log.filter_from_errors()), None)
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
