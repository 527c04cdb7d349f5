"""JSON whose records aren't one to a line: an array of them, or objects that span lines."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from fsdp_mt.corpus.compression import without_compression
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import LONGEST_RECORD, Record
from fsdp_mt.corpus.readers.tabular.jsonl import DEEPEST, TOO_DEEP, read_jsonl, without_repeats
from fsdp_mt.corpus.readers.tabular.translation_field import labelled_texts
from fsdp_mt.corpus.text import NOT_UNICODE, error_at, open_text, start_of

_Events = Iterator[tuple[str, Any]]

_ARRAY_KEYS = ("data", "items", "pairs", "records", "rows", "translations")
_WRAPPED = re.compile(rf'"({"|".join(_ARRAY_KEYS)})"\s*:\s*\[\s*{{')
_PIECE = 1 << 16  # characters

# The faster backend reads half of a surrogate pair as "?", silently.
_BACKEND = ijson.get_backend("python")


def read_json(path: Path, options: ReadOptions) -> Iterator[Record]:
    return read_jsonl(path, options) if _is_json_lines(path) else _read_document(path, options)


def _is_json_lines(path: Path) -> bool:
    first, *more = re.split(r"[\r\n]", start_of(path).strip(), maxsplit=1)
    if first.startswith("[") or first.rstrip() == "{":
        return False
    if without_compression(path).suffix.lower() in (".jsonl", ".ndjson"):
        return True
    return first.rstrip().endswith("}") if more else not _WRAPPED.search(first)


class _Source:
    """Gives ijson at most a line at a time, so that the line of each event is known."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        self.line = self.since_record = 0

    def events(self) -> _Events:
        events = ijson.sendable_list()
        parser = _BACKEND.basic_parse_coro(events, multiple_values=True)
        try:
            for piece in self._pieces():
                parser.send(piece.encode())  # refuses the surrogates that stand for bad bytes
                yield from events
                events.clear()
            parser.close()
            yield from events
        finally:
            with contextlib.suppress(ijson.JSONError):  # that a file was left unfinished
                parser.close()

    def _pieces(self) -> Iterator[str]:
        starts_line = True
        while piece := self._text.readline(_PIECE):
            self.line += starts_line
            self.since_record += len(piece)
            if self.since_record > LONGEST_RECORD:
                raise ValueError(f"has a record beyond the limit of {LONGEST_RECORD:,} characters.")
            # Files that were joined with cat have a byte-order mark at each joint.
            piece = re.sub("^\ufeff", " ", piece) if starts_line else piece
            # ijson keeps all that it has got, until a piece ends outside a string.
            yield from filter(None, piece.rpartition("}"))
            starts_line = piece.endswith("\n")


def _read_document(path: Path, options: ReadOptions) -> Iterator[Record]:
    relabel = functools.lru_cache(1024)(lambda keys: options.relabel(keys, path))
    with open_text(path) as text:
        source = _Source(text)
        try:
            for line, record in _records(source):
                source.since_record = 0
                keys, values = labelled_texts(record)
                yield line, relabel(keys), values
        except UnicodeError:
            raise error_at(path, source.line or 1, NOT_UNICODE) from None
        except (ijson.JSONError, json.JSONDecodeError) as error:
            cause = re.sub(r"( at \d+|( at)?: line \d.*)$", "", str(error))[:200]
            raise error_at(path, source.line, f"is not valid JSON: {cause}.") from None
        except ValueError as error:
            raise error_at(path, source.line, str(error)) from None


def _records(source: _Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those of an array, which may be in an object. Any other outermost object is one itself."""
    events = source.events()
    for event, _ in events:
        if event == "start_array":
            yield from _elements(events, source)
            continue
        line, fields, has_array = source.line, [], False
        for key in _keys(event, events):
            start = next(events)
            if key in _ARRAY_KEYS and start[0] == "start_array":
                has_array = True
                yield from _elements(events, source)
            else:
                fields.append((key, _value(start, events, depth=2)))
        if not has_array:
            yield line, without_repeats(fields)


def _elements(events: _Events, source: _Source) -> Iterator[tuple[int, dict[str, Any]]]:
    for event, _ in iter(events.__next__, ("end_array", None)):
        yield source.line, _object(event, events, depth=1)


def _object(event: str, events: _Events, depth: int) -> dict[str, Any]:
    keys = _keys(event, events)
    return without_repeats([(key, _value(next(events), events, depth + 1)) for key in keys])


def _keys(event: str, events: _Events) -> Iterator[str]:
    """Of the object that the event starts. Each key's value must be taken before the next key."""
    if event != "start_map":
        raise ValueError('is not a JSON object, where one like {"en": ..., "de": ...} is needed.')
    return (key for _, key in iter(events.__next__, ("end_map", None)))


def _value(start: tuple[str, Any], events: _Events, depth: int) -> Any:
    """As JSON Lines would give it. ijson's own builder has no limit, and drops a repeated key."""
    event, value = start
    if not event.startswith("start_"):
        return str(value) if event == "number" else value
    if depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    if event == "start_map":
        return _object(event, events, depth)
    return [_value(each, events, depth + 1) for each in iter(events.__next__, ("end_array", None))]
