"""Finds the corpora that the user's PATHs stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.compression import open_bytes, without_compression
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.columns import Layout
from fsdp_mt.corpus.readers.jsonl import read_jsonl
from fsdp_mt.corpus.readers.parallel_text import ParallelText, among_files, at_prefix, named_files
from fsdp_mt.corpus.readers.records import Reader, RecordFile, directions_in
from fsdp_mt.corpus.readers.tables import read_table
from fsdp_mt.corpus.readers.tmx import read_tmx
from fsdp_mt.corpus.text import marked_encoding
from fsdp_mt.errors import DataError

Corpus = ParallelText | RecordFile  # iterates over the sentence pairs of one direction

_READERS: dict[str, Reader] = {
    ".tsv": read_table,
    ".csv": read_table,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_jsonl,
    ".tmx": read_tmx,
}


@dataclass(frozen=True)
class _Source:
    """What one PATH holds."""

    corpus: Callable[[Pair], Corpus | None]
    why_not: Callable[[Pair], str]


def find_corpora(paths: Sequence[str], layout: Layout) -> dict[Pair, list[Corpus]]:
    """The corpora of each direction. Every path must serve some direction, and the reverse."""
    found: dict[Pair, list[Corpus]] = {pair: [] for pair in layout.pairs}
    sources = {path: _open(path, layout) for path in paths}
    for path, source in sources.items():
        corpora = {pair: corpus for pair in layout.pairs if (corpus := source.corpus(pair))}
        if not corpora:
            raise _not_found([path], layout.pairs[0], source)
        for pair, corpus in corpora.items():
            if corpus not in found[pair]:
                found[pair].append(corpus)
    for pair in layout.pairs:
        if not found[pair]:
            raise _not_found(paths, pair, sources[paths[0]])
    return found


def _open(text: str, layout: Layout) -> _Source:
    wanted = layout.pairs
    if files := named_files(text):
        names = f"It names only {', '.join(files)}."
        return _Source(lambda pair: among_files(files, pair, wanted, text), lambda _: names)

    path = Path(text)
    read = _READERS.get(without_compression(path).suffix.lower())
    if read and path.is_file():
        return _record_file(path, read, layout)
    prefix = _prefix(path, layout)
    if prefix == path and path.is_file() and not any(at_prefix(path, p, wanted) for p in wanted):
        return _record_file(path, _reader_by_content(path), layout)
    return _Source(
        lambda pair: at_prefix(prefix, pair, wanted),
        lambda pair: "There is no such file." if read else _needed_files(prefix, pair),
    )


def _record_file(path: Path, read: Reader, layout: Layout) -> _Source:
    served, labels = directions_in(path, read, layout)
    names = f"It has {', '.join(labels)[:300]}. Check --pairs, or give --columns."
    return _Source(
        lambda pair: RecordFile(path, pair, read, layout) if pair in served else None,
        lambda _: names if labels else "It has no records.",
    )


def _prefix(path: Path, layout: Layout) -> Path:
    """Naming a corpus's file, like train.en.gz, is as good as naming its prefix."""
    bare = without_compression(path)
    label = bare.suffix[1:]
    is_language = layout.wants(label) and not any(pair.is_named(label) for pair in layout.pairs)
    return bare.with_suffix("") if is_language and path.is_file() else path


def _reader_by_content(path: Path) -> Reader:
    with open_bytes(path) as file:
        start = file.read(1000)
    text = start.decode(marked_encoding(start) or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    if text.startswith(("<?xml", "<!DOCTYPE", "<tmx")):
        return read_tmx
    return read_jsonl if text.startswith('{"') else read_table


def _needed_files(prefix: Path, pair: Pair) -> str:
    source, target = pair
    return (
        f"It needs the files {prefix}.{source} and {prefix}.{target}, or {prefix}.{pair}.{source} "
        f"and {prefix}.{pair}.{target}, plain or compressed. Give files with other names as "
        f"{source}=FILE,{target}=FILE."
    )


def _not_found(paths: Sequence[str], pair: Pair, source: _Source) -> DataError:
    return DataError(f"There is no {pair} corpus at {', '.join(paths)}. {source.why_not(pair)}")
