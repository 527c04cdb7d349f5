"""Reads each file of some corpora once, however many directions share it."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fsdp_mt.corpus.columns.record_columns import RecordColumns
from fsdp_mt.corpus.columns.text_batches import (
    BatchFolder,
    Column,
    Part,
    Sides,
    TextBatch,
    chosen_parts,
    is_full,
)
from fsdp_mt.corpus.readers.numbered_texts import has_text_field, id_checksum
from fsdp_mt.corpus.readers.parallel_text import ParallelText, is_sgml, read_sentences
from fsdp_mt.corpus.readers.records import RecordFile
from fsdp_mt.corpus.readers.sources import Corpus


@dataclass
class _Lines:
    column: Column = field(default_factory=list)
    count: int = 0
    needed: int = 0  # up to the last one that isn't blank

    def first(self, count: int) -> Column:
        if count == self.count:
            return self.column
        return list(chosen_parts(self.column, np.arange(self.count) < count))


class CorpusColumns:
    """Gives each corpus the pairs that iterating over it would give, and the same errors."""

    def __init__(self, corpora: Iterable[Corpus], folder: Path) -> None:
        self.sides: dict[Corpus, Sides] = {}
        self._corpora, self._folder = list(dict.fromkeys(corpora)), BatchFolder(folder)
        self._files: dict[Path, _Lines] = {}
        self._has_records, self._is_sgml = functools.cache(has_text_field), functools.cache(is_sgml)
        self._ids = functools.cache(id_checksum)

    def read(self) -> Iterator[TextBatch]:
        """Yields each batch as it is written. After the last, `sides` is complete."""
        directions: dict[Path, list[RecordFile]] = collections.defaultdict(list)
        for corpus in self._corpora:
            if isinstance(corpus, RecordFile):
                directions[corpus.path].append(corpus)
        for corpus in self._corpora:
            if isinstance(corpus, ParallelText):
                yield from self._read_parallel(corpus)
            elif corpus not in self.sides:
                records = RecordColumns(directions[corpus.path], self._folder)
                yield from records.read()
                self.sides.update(records.sides.items())

    def _read_parallel(self, corpus: ParallelText) -> Iterator[TextBatch]:
        if self._goes_by_position(corpus.files):
            for path in corpus.files:
                if path not in self._files:
                    self._files[path] = _Lines()
                    yield from self._write(read_sentences(path), self._files[path])
            source, target = (self._files[path] for path in corpus.files)
            count = min(source.count, target.count)
            if max(source.needed, target.needed) <= count:
                self.sides[corpus] = source.first(count), target.first(count)
                return
        # The corpus pairs these sentences up itself, or says why it can't.
        source, target = _Lines(), _Lines()
        yield from self._write((texts[0] for texts in corpus), source)
        yield from self._write((texts[1] for texts in corpus), target)
        self.sides[corpus] = source.column, target.column

    def _goes_by_position(self, files: Sequence[Path]) -> bool:
        if all(map(self._has_records, files)):
            return self._ids(files[0]) == self._ids(files[1])
        return not all(map(self._is_sgml, files))

    def _write(self, sentences: Iterator[str], into: _Lines) -> Iterator[TextBatch]:
        while lines := _take(sentences):
            into.column.append(Part(self._folder.write(lines)))
            if last := next((n for n in range(len(lines), 0, -1) if lines[n - 1].strip()), 0):
                into.needed = into.count + last
            into.count += len(lines)
            yield into.column[-1].batch


def _take(sentences: Iterator[str]) -> list[str]:
    lines, characters = [], 0
    for line in sentences:
        lines.append(line)
        characters += len(line)
        if is_full(len(lines), characters):
            break
    return lines
