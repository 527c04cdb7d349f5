"""The PO files of gettext. Babel parses them, one entry at a time."""

import functools
import gettext
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from babel.messages import Catalog, Message
from babel.messages.pofile import PoFileParser

from fsdp_mt.corpus.compression import without_compression
from fsdp_mt.corpus.languages import is_language
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import LONGEST_RECORD, UNTRANSLATED, Labels, Record
from fsdp_mt.corpus.text import error_at, read_lines, start_of

_CHARSET = re.compile(r'(?i)"Content-Type:[^"]*charset=(?!CHARSET)([\w.:-]+)')
_SCRIPTS = {"latin": "_Latn", "cyrillic": "_Cyrl"}
_MANY = 3  # the count that stands for msgid_plural, as some languages have a form for just 2

# Babel takes any first and last character for quotes, and keywords in any order. So a file that
# is cut or has lost a line would give wrong pairs, if its lines weren't checked against these.
_LINE = re.compile(r'(msg[a-z_]+(?:\[\d\])?)?\s*("[^"\\]*(?:\\.[^"\\]*)*")')
_MAY_FOLLOW = {
    "#": {"#", "msgctxt", "msgid"},
    "msgctxt": {"", "msgid"},
    "msgid": {"", "msgid_plural", "msgstr"},
    "msgid_plural": {"", "msgstr[0]"},
    "msgstr": {"", "#", "msgctxt", "msgid"},
    **{f"msgstr[{n}]": {"", "#", "msgctxt", "msgid", f"msgstr[{n + 1}]"} for n in range(10)},
}


class _LastEntry(Catalog):
    """A real catalog keeps every entry, and refuses a header for an odd date or locale."""

    num_plurals = 10  # the header may give too few
    entry: Message

    def __setitem__(self, key: Any, message: Message) -> None:
        self.entry = message


def read_po(path: Path, options: ReadOptions) -> Iterator[Record]:
    catalog = _LastEntry()
    parser = PoFileParser(catalog, abort_invalid=True)
    header: dict[str, str] = {}
    labels = None
    for line, lines in _entries(path):
        parser.parse(lines)
        entry = catalog.entry
        if entry.id:
            labels = labels or _labels(header, path, options)
            for source, target in _texts(entry, header, path, line):
                is_usable = target and not entry.fuzzy
                yield line, labels if is_usable else (labels[0], UNTRANSLATED), (source, target)
        elif not entry.context:  # files that were joined with cat have several headers
            fields = (field.partition(":") for field in str(entry.string).split("\n"))
            header, labels = {name.lower(): value.strip() for name, _, value in fields}, None


def _texts(entry: Any, header: Mapping[str, str], path: Path, line: int) -> list[tuple[str, str]]:
    if not entry.pluralizable:
        return [(entry.id, entry.string)]
    rule = header.get("plural-forms", "")
    try:
        return [(text, entry.string[n]) for text, n in zip(entry.id, _forms(rule), strict=True)]
    except (ValueError, SyntaxError, ZeroDivisionError, IndexError):
        problem = f"has plurals, but the header's Plural-Forms is not valid: {rule[:200]}"
        raise error_at(path, line, problem) from None


@functools.lru_cache(16)
def _forms(rule: str) -> tuple[int, int]:
    """The numbers of the msgstr that go with msgid and with msgid_plural."""
    formula = re.search(r"\bplural\s*=(?!EXPRESSION)([^;]+)", rule)
    form_of = gettext.c2py(formula[1] if formula else "n != 1")
    return form_of(1), form_of(_MANY)


def _labels(header: Mapping[str, str], path: Path, options: ReadOptions) -> Labels:
    """The header's word, then the user's, and then gettext's conventions."""
    source, target = (_code(header.get(name, "")) for name in ("x-source-language", "language"))
    given = options.columns.values()
    if not source and "msgid" not in given:
        source = "en"
    if not target and "msgstr" not in given:
        folder = path.parent.parent.name if path.parent.name == "LC_MESSAGES" else ""
        name = without_compression(path).stem.rpartition(".")[2]
        target = next(filter(is_language, map(_code, (folder, name))), "")
    return options.label_sides(("msgid", "msgstr"), (source, target), path)


def _code(locale: str) -> str:
    """Like sr_RS_Latn for sr_RS.UTF-8@latin. A variant such as en@quot fits no language."""
    name, at, variant = locale.partition("@")
    return name.partition(".")[0] + _SCRIPTS.get(variant, at + variant)


def _entries(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The first line's number and the lines of each entry that isn't obsolete."""
    charset = _CHARSET.search(start_of(path))
    lines: list[str] = []
    last, first, size = "#", 0, 0
    for number, line in enumerate(read_lines(path, charset[1] if charset else None), 1):
        if not (line := line.strip()):
            continue
        keyword, line = _split_keyword(line, path, number)
        if keyword not in _MAY_FOLLOW[last]:
            expected = " or ".join(sorted(_MAY_FOLLOW[last] - {"", "#"}))
            raise error_at(path, number, f"is out of place, as {expected} must come next.")
        if last.startswith("msgstr") and keyword in _MAY_FOLLOW["#"]:
            yield first, lines
            lines, size = [], 0
        if line.startswith("#~"):  # the flags so far were an obsolete entry's
            lines = []
        elif keyword != "#" or line.startswith("#,"):
            lines.append(line)
            size += len(line)
        first = number if keyword == "msgid" else first
        last = keyword or last
        if size > LONGEST_RECORD:
            problem = f"is in an entry beyond the limit of {LONGEST_RECORD:,} characters."
            raise error_at(path, number, problem)
    if last.startswith("msgstr"):
        yield first, lines
    elif last != "#":
        raise error_at(path, number, "ends an entry before its msgstr. Is the file cut short?")


def _split_keyword(line: str, path: Path, number: int) -> tuple[str, str]:
    """Its keyword, which is "#" in a comment and "" in a continued string; and the line, tidied."""
    if line.startswith("#"):
        return "#", line
    if match := _LINE.fullmatch(line):
        return match[1] or "", f"{match[1] or ''} {match[2]}"
    raise error_at(path, number, 'is not valid PO. A line is like msgid "text", with both quotes.')
