"""Finds the corpora that the user's PATHs stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.compression import has_archive_suffix, is_file, without_compression
from fsdp_mt.corpus.languages import fits
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.folder_corpora import Corpus, corpora_among, listed
from fsdp_mt.corpus.readers.formats import (
    FileFormat,
    format_by_start,
    format_by_suffix,
    format_names,
)
from fsdp_mt.corpus.readers.listing import files_at
from fsdp_mt.corpus.readers.parallel_text import among_files, at_prefix, named_files
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import RecordFile, directions_in
from fsdp_mt.errors import DataError

_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True)
class _Source:
    """What one PATH holds."""

    corpora: Callable[[Pair], Sequence[Corpus | None]]
    why_not: Callable[[Pair], str]


def find_corpora(paths: Sequence[str], options: ReadOptions) -> dict[Pair, list[Corpus]]:
    """The corpora of each direction. Every path must serve some direction, and the reverse."""
    found: dict[Pair, dict[Corpus, None]] = {pair: {} for pair in options.pairs}
    sources = {path: _open(path, options) for path in paths}
    for path, source in sources.items():
        held = [(pair, each) for pair in options.pairs for each in source.corpora(pair) if each]
        if not held:
            raise _not_found([path], options.pairs[0], source, options)
        for pair, corpus in held:
            found[pair][corpus] = None
    for pair in options.pairs:
        if not found[pair]:
            raise _not_found(paths, pair, sources[paths[0]], options)
    return {pair: list(corpora) for pair, corpora in found.items()}


def _open(text: str, options: ReadOptions) -> _Source:
    wanted = options.pairs
    if named := named_files(text):
        names = f"It names only {', '.join(named)}."
        return _Source(lambda pair: [among_files(named, pair, wanted, text)], lambda _: names)

    path = Path(text)
    known = format_by_suffix(path)
    if known and is_file(path):
        return _record_file(path, known, options)
    if path.suffix.lower() in _OTHER_WORKBOOKS and is_file(path):
        raise DataError(f"{path} is in a format that isn't read. Save it as .xlsx or as CSV.")
    prefix = _prefix(path, options)
    if prefix == path and not any(at_prefix(path, pair, wanted) for pair in wanted):
        if (files := files_at(path)) is not None:
            return _folder(files, path, options)
        if is_file(path):
            return _record_file(path, format_by_start(path), options)
    return _Source(
        lambda pair: [at_prefix(prefix, pair, wanted)],
        lambda pair: "There is no such file." if known else _needed_files(prefix, pair),
    )


def _record_file(path: Path, file_format: FileFormat, options: ReadOptions) -> _Source:
    read = file_format.load_reader()
    served, labels = directions_in(path, read, options)
    names = f"It has {', '.join(labels)[:300]}. Check --pairs, or give --columns."
    return _Source(
        lambda pair: [RecordFile(path, pair, read, options)] if pair in served else [],
        lambda _: names if labels else "It has no records.",
    )


def _folder(files: list[Path], place: Path, options: ReadOptions) -> _Source:
    if len(files) == 1 and not has_archive_suffix(files[0]):  # it needs no telling name
        return _record_file(
            files[0], format_by_suffix(files[0]) or format_by_start(files[0]), options
        )
    found = corpora_among(files, place, options)

    def why_not(pair: Pair) -> str:
        if not files:
            return "It has no files with sentences."
        return (
            f"It has {listed(files, place)}. Check --pairs, or give one file as the PATH, or "
            f"parallel text as {pair.source}=FILE,{pair.target}=FILE. A FILE is like {files[0]}."
        )

    return _Source(lambda pair: found.get(pair, []), why_not)


def _prefix(path: Path, options: ReadOptions) -> Path:
    """Naming a corpus's file, like train.en.gz, is as good as naming its prefix."""
    bare = without_compression(path)
    label = bare.suffix[1:]
    is_language = options.wants(label) and not any(pair.is_named(label) for pair in options.pairs)
    return bare.with_suffix("") if is_language and is_file(path) else path


def _needed_files(prefix: Path, pair: Pair) -> str:
    source, target = pair
    return (
        f"It needs the files {prefix}.{source} and {prefix}.{target}, or {prefix}.{pair}.{source} "
        f"and {prefix}.{pair}.{target}, plain or compressed. Give files with other names as "
        f"{source}=FILE,{target}=FILE, a folder or an archive, or one "
        f"{format_names()} file."
    )


def _not_found(
    paths: Sequence[str], pair: Pair, source: _Source, options: ReadOptions
) -> DataError:
    message = f"There is no {pair} corpus at {', '.join(paths)}. {source.why_not(pair)}"
    codes = dict.fromkeys(code for each in options.pairs for code in each)
    for language in pair:
        if len(varieties := [code for code in codes if fits(language.split("_")[0], code)]) > 1:
            message += (
                f" As --pairs has {' and '.join(varieties)}, text serves only the one that is "
                "closest to its label."
            )
    return DataError(message)
