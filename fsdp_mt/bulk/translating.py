"""The lines that `fsdp-mt translate` reads and writes."""

import io
import json
import math
import select
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from fsdp_mt.corpus.text import NOT_TEXT, error_at, json_line
from fsdp_mt.translation.jobs import Progress, Request, TranslationJob

_PAUSE_SECONDS = 0.05
_SHAPE = 'must be an object like {"source": "...", "prefix": "...", "terms": ["..."]}.'


class Translating:
    sums: Sequence[float] = ()

    def __init__(self, job: TranslationJob, as_json: bool) -> None:
        self._job, self._as_json = job, as_json
        self._sources: list[str] = []

    def skip(self, item: Request) -> None:
        self._job.next_line += 1

    def add(self, item: Request) -> None:
        self._job.add(item)
        self._sources.append(item.source)

    def lines(self, progress: Progress) -> Iterator[str]:
        sources, self._sources = self._sources, []
        for found, source in zip(self._job.flush(progress), sources, strict=True):
            if not self._as_json:
                yield found[0].text
                continue
            entries = [each._asdict() | {"score": rounded(each.score)} for each in found]
            yield json_line({"source": source, "translations": entries})


def rounded(score: float) -> float | None:
    """JSON has no NaN or infinity."""
    return round(score, 6) if math.isfinite(score) else None


def parse_requests(lines: Iterable[str], name: str, usual: Request) -> Iterator[Request]:
    """Of JSON Lines. A line's terms join the `usual` ones, and its prefix replaces that one."""
    for number, line in enumerate(lines, 1):
        try:
            fields = json.loads(line) if line.strip() else {"source": ""}
        except (ValueError, RecursionError) as error:
            raise error_at(name, number, f"is not valid JSON: {error}. It {_SHAPE}") from None
        if not isinstance(fields, dict) or "source" not in fields:
            raise error_at(name, number, _SHAPE)
        for key, value in fields.items():
            if key not in Request._fields:
                raise error_at(name, number, f"has the unknown key {key!r}. It {_SHAPE}")
            texts = value if key == "terms" else [value]
            if not isinstance(texts, list) or not all(map(_is_text, texts)):
                raise error_at(name, number, f"has a bad value for {key!r}. It {_SHAPE}")
        fields["terms"] = (*usual.terms, *fields.get("terms", ()))
        yield usual._replace(**fields)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not NOT_TEXT.search(value)


def watched(stream: Any, on_pause: Callable[[], None]) -> io.BufferedReader:
    """A pipe's or a terminal's writer may be waiting for an answer before it writes more."""
    if stream.seekable() and not stream.isatty():  # a file never pauses
        return stream
    return io.BufferedReader(_WatchedInput(stream, on_pause))


class _WatchedInput(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, on_pause: Callable[[], None]) -> None:
        self._raw, self._on_pause = cast(io.RawIOBase, stream.raw), on_pause

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if not select.select([self._raw], [], [], _PAUSE_SECONDS)[0]:
            self._on_pause()
        return self._raw.readinto(buffer)
