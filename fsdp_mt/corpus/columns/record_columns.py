"""Takes all directions out of a file of records in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.columns.text_batches import BatchFolder, Part, Sides, TextBatch, is_full
from fsdp_mt.corpus.readers.records import Labels, Record, RecordFile, text_at
from fsdp_mt.corpus.text import Place

_MOST_LAYOUTS = 4096  # that are remembered from one batch to the next


class _Layout(NamedTuple):
    """What the records with certain labels hold."""

    number: int
    serves: list[bool]  # for each direction
    positions: dict[int, int]  # of each column's value


@dataclass
class _Cells:
    """Those that a column has in this batch. Records may lack its language."""

    lines: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)


class _Written(NamedTuple):
    batch: TextBatch
    rows: np.ndarray
    has_text: np.ndarray


class RecordColumns:
    """Gives each of one file's `corpora` the pairs that iterating over it would give."""

    def __init__(self, corpora: Sequence[RecordFile], folder: BatchFolder) -> None:
        self.sides: dict[RecordFile, Sides] = {corpus: ([], []) for corpus in corpora}
        self._corpora, self._folder = corpora, folder
        languages = list(dict.fromkeys(code for corpus in corpora for code in corpus.pair))
        self._cells = [_Cells() for _ in languages]
        self._columns = [list(map(languages.index, corpus.pair)) for corpus in corpora]
        self._layouts: dict[Labels, _Layout] = {}
        self._rows: list[int] = []  # the layout of each record in this batch
        self._places: list[Place] = []
        self._lacking: dict[RecordFile, tuple[int, Place]] = {}  # how many records, and the first

    def read(self) -> Iterator[TextBatch]:
        """Yields each batch as it is written. After the last, `sides` is complete."""
        first, characters = self._corpora[0], 0
        for record in first.read(first.path, first.options):
            layout = self._layouts.get(record[1]) or self._new_layout(record)
            row = len(self._rows)
            for column, position in layout.positions.items():
                text, cells = text_at(first.path, record, position), self._cells[column]
                cells.lines.append(text)
                cells.rows.append(row)
                characters += len(text)
            self._rows.append(layout.number)
            self._places.append(record[0])
            if is_full(row + 1, characters, len(self._cells)):
                yield from self._write()
                characters = 0
        if self._rows:
            yield from self._write()
        for corpus in self._corpora:
            if corpus in self._lacking:
                corpus.warn_of_lacking(*self._lacking[corpus])

    def _new_layout(self, record: Record) -> _Layout:
        layout = _Layout(len(self._layouts), [], {})
        for corpus, columns in zip(self._corpora, self._columns, strict=True):
            found = corpus.positions(record)
            layout.serves.append(found is not None)
            for side, position in enumerate(found or ()):
                # With several varieties of a language, its label may depend on the direction.
                if layout.positions.setdefault(columns[side], position) != position:
                    columns[side] = self._copy_column(columns[side])
                    layout.positions[columns[side]] = position
        self._layouts[record[1]] = layout
        return layout

    def _copy_column(self, column: int) -> int:
        copy, cells = len(self._cells), self._cells[column]
        self._cells.append(_Cells(cells.lines.copy(), cells.rows.copy()))
        for layout in self._layouts.values():
            if column in layout.positions:
                layout.positions[copy] = layout.positions[column]
        return copy

    def _write(self) -> list[TextBatch]:
        written = {
            column: _Written(
                self._folder.write(cells.lines),
                np.array(cells.rows),
                np.fromiter(map(bool, cells.lines), bool),
            )
            for column, cells in enumerate(self._cells)
            if cells.lines
        }
        serves = np.array([layout.serves for layout in self._layouts.values()])
        layouts = np.array(self._rows)
        for number, corpus in enumerate(self._corpora):
            is_served = serves[layouts, number]  # (rows,)
            if not is_served.all():
                count, place = self._lacking.get(corpus, (0, self._places[is_served.argmin()]))
                self._lacking[corpus] = count + int((~is_served).sum()), place
            if is_served.any():
                sides = [written[column] for column in self._columns[number]]
                self._append(corpus, sides, np.flatnonzero(is_served))
        self._cells, self._rows, self._places = [_Cells() for _ in self._cells], [], []
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        return [each.batch for each in written.values()]

    def _append(self, corpus: RecordFile, sides: Sequence[_Written], rows: np.ndarray) -> None:
        places = [side.rows.searchsorted(rows).astype(np.int32) for side in sides]
        is_pair = sides[0].has_text[places[0]] | sides[1].has_text[places[1]]
        if count := is_pair.sum():
            for column, side, own in zip(self.sides[corpus], sides, places, strict=True):
                column.append(Part(side.batch, None if count == side.batch.size else own[is_pair]))
