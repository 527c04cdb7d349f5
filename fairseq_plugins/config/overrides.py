"""Reads the KEY=VALUE overrides of a command line, in Hydra's grammar or beyond it.

Hydra gives a value a type before it knows the key, so `2026_12_27` would become a number. Here a
value stays text until its key is known.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hydra.core.override_parser import types as hydra_types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fsdp_mt.errors import OptionError

_PARSER = OverridesParser.create()
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ENTRY = re.compile(rf"\s*({_QUOTED}|[^:]*?)\s*:(.*)", re.DOTALL)
# A quote opens only at the start of a value, so that an apostrophe is a letter.
_MARKS = re.compile(rf"(?<![^\s,:\[({{])(?:{_QUOTED})|\\.|[\[\](){{}},]")


class Override(NamedTuple):
    left: str  # the key, with any `+`, `~` or `@package`
    text: str  # of the value
    line: str

    @property
    def key(self) -> str:
        return self.left.lstrip("+~").partition("@")[0]

    @property
    def is_delete(self) -> bool:
        return self.left.startswith("~")

    @property
    def is_sweep(self) -> bool:
        parsed = _by_hydra(self.text)
        return parsed.is_sweep_override() if parsed else len(_split(self.text)) > 1


class Choice(NamedTuple):
    """One of the values that a sweep gives a key."""

    typed: str  # the override
    in_hydras_words: str  # the same, with `0.001` for `1e-3`


def parse_override(line: str) -> Override:
    left, equals, text = line.partition("=")
    try:
        _PARSER.parse_overrides([left + equals])
    except HydraException:
        raise OptionError(f"Can't read the override {line!r}. Write KEY=VALUE.") from None
    return Override(left, text, line)


def as_text(text: str) -> str | None:
    """The value for a key that takes text. Hydra's `null`, quotes and escapes still apply."""
    parsed = _by_hydra(text)
    if parsed is None or parsed.is_sweep_override():
        return text  # here a comma is part of the text: en-de,en-fr
    value = parsed.value()
    if value is None or isinstance(value, str):
        return value
    is_cast = text.rstrip().endswith(")")
    return str(value) if is_cast else text.strip()


def as_value(text: str, holds_text: bool = False) -> Any:
    """The value for any other key.

    Args:
        holds_text: whether the items of a list or a mapping, or a single one, are all text.
    """
    if (entries := entries_of(text)) is not None:
        return {key: _as_item(item, holds_text) for key, item in entries}
    if (items := _items_within("[]", text)) is not None:
        return [_as_item(item, holds_text) for item in items]
    parsed = None if holds_text else _by_hydra(text)
    return parsed.value() if parsed and not parsed.is_sweep_override() else as_text(text)


def _as_item(text: str, holds_text: bool) -> Any:
    """Inside brackets, JSON's strings and Python's tuples and `None` count too."""
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            return json.loads(text)
    if (items := _items_within("()", text)) is not None:
        return [_as_item(item, holds_text) for item in items]
    return None if text == "None" else as_value(text, holds_text)


def entries_of(text: str) -> list[tuple[str, str]] | None:
    """The keys of a mapping, each with the text of its value. None if it is no mapping."""
    if (items := _items_within("{}", text)) is None:
        return None
    matches = [match for item in items if (match := _ENTRY.fullmatch(item))]
    entries = [(match[1].strip("'\""), match[2].strip()) for match in matches]
    return entries if len(entries) == len(items) else None


def choices_of(line: str) -> list[Choice]:
    left, text, _ = override = parse_override(line)
    if not override.is_sweep:
        return [Choice(line, line)]
    typed = words = _split(text)
    if parsed := _by_hydra(text):
        kinds = hydra_types.ValueType
        is_countable = parsed.value_type not in (kinds.INTERVAL_SWEEP, kinds.GLOB_CHOICE_SWEEP)
        if not (is_countable and (words := list(parsed.sweep_string_iterator()))):
            raise OptionError(f"Can't sweep over {line}. List the values, as in KEY=1,2.")
        if len(typed) == 1:  # a function, such as `range`
            typed = _items_within("()", text.strip().removeprefix("choice")) or words
    return [Choice(f"{left}={a}", f"{left}={b}") for a, b in zip(typed, words, strict=True)]


def several_choices(override: Override) -> OptionError:
    return OptionError(f"{override.line} has several choices. Keep one, or add --multirun.")


def _by_hydra(text: str) -> hydra_types.Override | None:
    """None if its grammar has no place for the text, as for much that paths and patterns hold."""
    try:
        return _PARSER.parse_overrides([f"key={text}"])[0]
    except HydraException:
        return None


def _items_within(brackets: str, text: str) -> list[str] | None:
    """The items between one pair of brackets, if that is all of the text."""
    text = text.strip()
    closings = [end for end, mark, depth in _marks(text) if depth == 0]
    if text[:1] + text[-1:] != brackets or closings[:1] != [len(text)]:
        return None
    *items, last = _split(text[1:-1])
    return [*items, last] if last else items


def _split(text: str) -> list[str]:
    """At the commas that are outside all brackets and quotes."""
    cuts = [0, *(end for end, mark, depth in _marks(text) if (mark, depth) == (",", 0))]
    return [text[a : b - 1].strip() for a, b in zip(cuts, [*cuts[1:], len(text) + 1], strict=True)]


def _marks(text: str) -> Iterator[tuple[int, str, int]]:
    """Each comma, bracket and quotation: where it ends, and how many brackets are open there."""
    depth = 0
    for match in _MARKS.finditer(text):
        depth += (match[0] in ("[", "(", "{")) - (match[0] in ("]", ")", "}"))
        yield match.end(), match[0], depth
