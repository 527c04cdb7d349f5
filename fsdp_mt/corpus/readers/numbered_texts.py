"""Data sets with a file of records for each language, like FLORES+: {"id": 0, "text": "..."}."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.formats import format_by_suffix
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import Record, text_at
from fsdp_mt.corpus.text import error_at, in_words

_FIELDS = Pair("id", "text")  # a reader gives the values of the "languages" that it is asked for


def has_text_field(path: Path) -> bool:
    first = next(_records(path), None)
    return first is not None and "text" in first[1]


def read_texts(path: Path) -> Iterator[str]:
    return (_text(path, record) for record in _records(path))


def pair_texts(files: tuple[Path, Path]) -> Iterator[tuple[str, str]]:
    """Record by record. Their ids, if they have any, must agree."""
    for source, target in itertools.zip_longest(*map(_records, files)):
        if source is None or target is None:
            longer, shorter = files if target is None else files[::-1]
            problem = f"has no partner, as {shorter} ends before it."
            raise error_at(longer, (source or target)[0], problem)
        ids = [_id(source), _id(target)]
        if ids[0] != ids[1]:
            raise error_at(
                files[0],
                source[0],
                f"has the id {ids[0]}, but {in_words(target[0])} of {files[1]} has {ids[1]}. Both "
                "files need the same sentences in the same order.",
            )
        yield _text(files[0], source), _text(files[1], target)


def id_checksum(path: Path) -> bytes:
    """The same for two files whose records pair up."""
    checksum = hashlib.sha256()
    for record in _records(path):
        checksum.update(f"{_id(record)!r}\n".encode())
    return checksum.digest()


def _id(record: Record) -> object:
    return dict(zip(*record[1:], strict=False)).get("id")


def _records(path: Path) -> Iterator[Record]:
    known = format_by_suffix(path)
    if known and known.has_fields:
        yield from known.load_reader()(path, ReadOptions([_FIELDS]))


def _text(path: Path, record: Record) -> str:
    if "text" not in record[1]:
        raise error_at(path, record[0], 'has no "text".')
    return text_at(path, record, record[1].index("text"))
