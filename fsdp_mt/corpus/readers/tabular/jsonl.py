"""JSON Lines: an object on each line, with a key for each language or a "translation" object."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Record
from fsdp_mt.corpus.readers.tabular.translation_field import labelled_texts
from fsdp_mt.corpus.text import error_at, read_lines

DEEPEST = 100
TOO_DEEP = f"is nested deeper than the limit of {DEEPEST} levels."


def read_jsonl(path: Path, options: ReadOptions) -> Iterator[Record]:
    relabel = functools.lru_cache(1024)(lambda keys: options.relabel(keys, path))
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                keys, values = labelled_texts(_parse(line))
            except ValueError as error:
                raise error_at(path, number, str(error)) from None
            yield number, relabel(keys), values


def _parse(line: str) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not valid JSON, in column {error.colno}: {error.msg.removesuffix(' at')}. "
            "JSON Lines has one whole object on each line."
        ) from None
    if line.count("{") + line.count("[") > DEEPEST and _depth(record) > DEEPEST:
        raise ValueError(TOO_DEEP)
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object. JSON Lines has one object on each line.")
    return record


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth


def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(items)
    if len(record) < len(items):
        seen: set[str] = set()
        for key, _ in items:
            if key in seen:
                raise ValueError(f"has the key {key!r} twice. Keep one.")
            seen.add(key)
    return record


# A sentence like 3.10 may have been saved as a number, and pandas writes NaN for a missing one.
_DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeats,
    parse_int=str,
    parse_float=str,
    parse_constant=lambda _: None,
    strict=False,
)
