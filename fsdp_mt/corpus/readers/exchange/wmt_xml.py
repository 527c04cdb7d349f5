"""The test sets of WMT since 2021: each document has its source and any number of references."""

import functools
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fsdp_mt.corpus.languages import fits
from fsdp_mt.corpus.readers.exchange.xml_stream import elements, sentence
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import UNTRANSLATED, Record
from fsdp_mt.corpus.text import error_at

_Segments = dict[str, tuple[int, str]]  # the line and the text for each id

_CHOICE = "ref:"  # --columns de=ref:B, as sacreBLEU names the references


def read_wmt_xml(path: Path, options: ReadOptions) -> Iterator[Record]:
    relabel = functools.lru_cache(1024)(lambda labels: options.relabel(labels, path))
    for document in elements(path, "doc"):
        if len(sources := document.findall("{*}src")) != 1:
            problem = f"has a <doc> with {len(sources)} <src>. WMT's format has one."
            raise error_at(path, document.sourceline, problem)
        segments = _segments(path, sources[0])
        references = [
            (label, _segments(path, reference))
            for label, reference in _references(path, document, options)
        ]
        for _, translations in references:
            for name, (line, _) in translations.items():
                if name not in segments:
                    problem = f"has segment {name!r}, which the document's source lacks."
                    raise error_at(path, line, problem)
        for name, (line, source) in segments.items():
            texts: dict[str, str] = {}
            for label, translations in references:
                if name in translations and translations[name][1]:
                    texts.setdefault(label, translations[name][1])
            labels = sources[0].get("lang", ""), *(texts or [UNTRANSLATED])
            yield line, relabel(labels), (source, *texts.values())


def _references(
    path: Path, document: etree._Element, options: ReadOptions
) -> Iterator[tuple[str, etree._Element]]:
    """Each with its label, in the order of the translators' names."""
    first: dict[str, str] = {}
    for reference in sorted(document.findall("{*}ref"), key=lambda ref: ref.get("translator", "")):
        code, name = reference.get("lang", ""), _CHOICE + reference.get("translator", "")
        chosen = [
            column.lower()
            for language, column in options.columns.items()
            if column.startswith(_CHOICE) and fits(code, language)
        ]
        if chosen:
            yield (code if name.lower() in chosen else f"{code} {name}"), reference
            continue
        if first.setdefault(code, name) != name and options.wants(code):
            language = next(each for pair in options.pairs for each in pair if fits(code, each))
            options.warn(
                f"{path} has several references in {code}, and {first[code]} is read. For "
                f"another, give --columns {language}={name}."
            )
        yield code, reference


def _segments(path: Path, side: etree._Element) -> _Segments:
    segments: _Segments = {}
    for number, segment in enumerate(side.iter("{*}seg"), 1):
        name = segment.get("id", str(number))
        if name in segments:
            raise error_at(path, segment.sourceline, f"has segment {name!r} again. Keep one.")
        segments[name] = segment.sourceline, sentence(path, segment)
    return segments
