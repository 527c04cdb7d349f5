"""The SGML test sets of WMT, NIST and IWSLT: one language in a file, one sentence in a <seg>."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from fsdp_mt.corpus.text import error_at, read_lines

SegmentId = tuple[str, str, int]  # its document, its own id, and how often these two came before

# These files are rarely valid: they have & and < as text, and attributes without quotes. So they
# go to the lenient HTML parser, with everything escaped that it must not take for markup.
_NOT_MARKUP = re.compile(r"(?i)<(?!/?(?:doc|seg)[\s/>])|&(?!#?\w+;)")
_ESCAPES = {"<": "&lt;", "&": "&amp;"}
# The parser closes an open <seg> silently. One that holds this element was left open.
_MARKER = "<br>"


def read_segments(path: Path) -> dict[SegmentId, tuple[int, str]]:
    """The line and the text of each segment, in the file's order."""
    segments: dict[SegmentId, tuple[int, str]] = {}
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for segment in _parse(path).iter("seg"):
        if len(segment):
            problem = "has a <seg> without its </seg>. Is the file cut short?"
            raise error_at(path, segment.sourceline, problem)
        name = segment.xpath("string(ancestor::doc[1]/@docid)"), segment.get("id", "")
        lines = (line.strip(" \t") for line in re.split(r"[\r\n]", segment.text or ""))
        segments[(*name, seen[name])] = segment.sourceline, " ".join(filter(None, lines))
        seen[name] += 1
    return segments


def pair_segments(files: tuple[Path, Path]) -> Iterator[tuple[str, str]]:
    """By their ids, because two files may have their documents in different orders."""
    sides = [read_segments(path) for path in files]
    for own, other in itertools.permutations(range(2)):
        for (document, name, repeats), (line, _) in sides[own].items():
            if (document, name, repeats) not in sides[other]:
                problem = (
                    " again. Keep one reference in each file."
                    if repeats
                    else f", which {files[other]} lacks. Both files need the same segments."
                )
                raise error_at(
                    files[own], line, f"has segment {name!r} of document {document!r}{problem}"
                )
    for key, (_, source) in sides[0].items():
        yield source, sides[1][key][1]


def _parse(path: Path) -> etree._Element:
    parser = etree.HTMLParser(no_network=True, huge_tree=True)
    parser.feed("<body>")
    for line in read_lines(path):
        escaped = _NOT_MARKUP.sub(lambda match: _ESCAPES[match[0]], f"{line}\n")
        parser.feed(re.sub(r"(?i)(?=</doc)", _MARKER, escaped))
    parser.feed(_MARKER)
    return parser.close()
