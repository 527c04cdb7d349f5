"""Parquet: a column for each language, or Hugging Face's `translation` column."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from fsdp_mt.corpus.compression import open_seekable
from fsdp_mt.corpus.languages import is_language
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Labels, Record
from fsdp_mt.corpus.readers.tabular.translation_field import FIELD, labelled_texts
from fsdp_mt.errors import DataError

_BATCH_ROWS = 512


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Record]:
    with open_seekable(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            schema = table.schema_arrow
            is_nested = FIELD in schema.names and pyarrow.types.is_nested(schema.field(FIELD).type)
            rows = (_nested_rows if is_nested else _flat_rows)(table, path, options)
            for number, (labels, values) in enumerate(rows, 1):
                yield f"row {number:,}", labels, [_as_text(value) for value in values]
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise DataError(f"Can't read {path} as Parquet: {cause}.") from error


def _nested_rows(table: Any, path: Path, options: ReadOptions) -> Iterator[tuple[Labels, Sequence]]:
    relabel = functools.lru_cache(1024)(lambda keys: options.relabel(keys, path))
    is_map = pyarrow.types.is_map(table.schema_arrow.field(FIELD).type)
    for (value,) in _values(table, [FIELD]):
        if is_map:
            yield relabel(tuple(str(key) for key, _ in value or ())), [x for _, x in value or ()]
        else:
            keys, values = labelled_texts({FIELD: value})
            yield relabel(keys), values


def _flat_rows(table: Any, path: Path, options: ReadOptions) -> Iterator[tuple[Labels, Sequence]]:
    """Only the wanted columns are read. The others may hold sound or images."""
    names = table.schema_arrow.names
    labels = options.relabel(names, path)
    if sum(is_language(label) for label in labels if label != "id") < 2:
        numbered = {int(c): code for code, c in options.columns.items() if c.isdecimal()}
        labels = tuple(numbered.get(number, label) for number, label in enumerate(labels, 1))
    wanted = [name for name, label in zip(names, labels, strict=True) if options.wants(label)]
    for row in _values(table, wanted or names[:1]):
        values = dict(zip(wanted, row, strict=False))
        yield labels, [values.get(name) for name in names]


def _values(table: Any, names: list[str]) -> Iterator[tuple[Any, ...]]:
    for batch in table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
        yield from zip(*(batch.column(name).to_pylist() for name in names), strict=True)


def _as_text(value: object) -> object:
    if isinstance(value, bytes):  # some writers don't mark their strings as such
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and math.isnan(value):  # pandas's missing value
        return None
    return str(value) if type(value) in (int, float) else value
