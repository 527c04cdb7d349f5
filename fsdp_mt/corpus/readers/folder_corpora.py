"""Finds the corpora among the files of a folder or an archive."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fsdp_mt.corpus.compression import has_archive_suffix, without_compression
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.formats import FileFormat, format_by_root, format_by_suffix
from fsdp_mt.corpus.readers.numbered_texts import has_text_field
from fsdp_mt.corpus.readers.parallel_text import ParallelText, among_files, is_sgml
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.records import RecordFile, directions_in
from fsdp_mt.errors import DataError

Corpus = ParallelText | RecordFile  # iterates over the sentence pairs of one direction
Found = dict[Pair, list[Corpus]]

_SPLIT = re.compile(
    r"(?i)(?<![a-z])(?:news)?(?:(?P<train>train|training)|(?P<dev>dev|val|valid|validation)"
    r"|(?P<devtest>devtest)|(?P<test>test|tst))(?![a-z])"
)
_AFTER_LANGUAGE = re.compile(r"(?i)txt|sgml?|seed")  # besides a split, as in FLORES's eng_Latn.dev
_SIDE = re.compile(r"-(src|ref)$")  # as in newstest2019-src.eng.txt and newstest2019-ref.deu.txt


def corpora_among(files: Sequence[Path], place: Path, options: ReadOptions) -> Found:
    """The corpora of each direction that has any."""
    found = _parallel_texts(files, options)
    taken = {path for corpora in found.values() for corpus in corpora for path in corpus.files}
    others = {path: known for path in files if path not in taken and (known := _format_of(path))}
    for corpus in _record_files(others, options, has_text=bool(found)):
        found.setdefault(corpus.pair, []).append(corpus)
    if archives := [path for path in files if has_archive_suffix(path)]:
        options.warn(f"The archives in {place} are not opened: {listed(archives, place)}.")
    for pair, corpora in found.items():
        _check_one_split([corpus.files[0] for corpus in corpora], place)
        if len({_series(corpus.files[0]) for corpus in corpora}) > 1:
            names = listed((corpus.files[0] for corpus in corpora), place)
            options.warn(f"{len(corpora):,} corpora at {place} are joined for {pair}: {names}.")
    return found


def listed(files: Iterable[Path], place: Path) -> str:
    """The first few, by their paths within the place."""
    names = [str(_within(path, place)) for path in files]
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _parallel_texts(files: Sequence[Path], options: ReadOptions) -> Found:
    """Files whose paths differ only in their language belong together."""
    groups: dict[Path, dict[str, Path]] = {}
    for path in files:
        parts = without_compression(path).name.split(".")
        has_suffix = len(parts) > 1 and options.wants(parts[-2]) and _is_text(path, parts[-1])
        position = -2 if has_suffix else -1
        label, parts[position] = parts[position], "*"
        if options.wants(label) and not any(pair.is_named(label) for pair in options.pairs):
            name = ".".join(_SIDE.sub("-*", part) for part in parts)
            groups.setdefault(path.with_name(name), {})[label] = path
    found: Found = {}
    for pattern, group in groups.items():
        for pair in options.pairs:
            if corpus := among_files(group, pair, options.pairs, str(pattern)):
                found.setdefault(pair, []).append(corpus)
    return found


def _is_text(path: Path, suffix: str) -> bool:
    """Whether a file named like LANG.SUFFIX holds the sentences of that language."""
    if suffix.lower() == "xml":
        return is_sgml(path)
    return bool(_AFTER_LANGUAGE.fullmatch(suffix) or _SPLIT.match(suffix)) or has_text_field(path)


def _format_of(path: Path) -> FileFormat | None:
    """Other XML, such as OPUS's alignments, is no corpus."""
    is_xml = without_compression(path).suffix.lower() == ".xml"
    return format_by_root(path) if is_xml else format_by_suffix(path)


def _record_files(
    files: dict[Path, FileFormat], options: ReadOptions, has_text: bool
) -> list[RecordFile]:
    """Beside a corpus that names its languages, a file that doesn't is taken for something else."""
    corpora, errors = _probe(files, replace(options, may_assume=False))
    if not (corpora or has_text):
        corpora, errors = _probe(files, options)
    formats_in_use = {files[corpus.path] for corpus in corpora}
    for path, error in errors.items():
        if files[path] in formats_in_use or not (corpora or has_text):  # a shard, or all there is
            raise error
        options.warn(f"{path} is left out. {error}")
    return corpora


def _probe(
    files: dict[Path, FileFormat], options: ReadOptions
) -> tuple[list[RecordFile], dict[Path, DataError]]:
    corpora, errors = [], {}
    for path, file_format in files.items():
        read = file_format.load_reader()
        try:
            served, _ = directions_in(path, read, options)
        except DataError as error:
            errors[path] = error
        else:
            corpora += [RecordFile(path, p, read, options) for p in options.pairs if p in served]
    return corpora, errors


def _check_one_split(files: Sequence[Path], place: Path) -> None:
    """Joining them would train on the test set."""
    splits: dict[str | None, tuple[Path, str]] = {}  # the first file of each, and its word for it
    for path in files:
        if words := list(_SPLIT.finditer(str(_within(path, place)))):
            splits.setdefault(words[-1].lastgroup, (path, words[-1][0]))
    if len(splits) > 1:
        firsts = [path for path, _ in splits.values()]
        path, word = splits.get("train") or next(iter(splits.values()))
        if word in str(_within(path, place).parent):
            choice = path.parent
        else:
            choice = path.with_name(f"*{word}" if path.name.endswith(word) else f"*{word}*")
        raise DataError(
            f"{place} has several splits: {listed(firsts, place)}. Choose one by its folder or by "
            f"a pattern, like '{choice}'."
        )


def _series(path: Path) -> str:
    """What the shards of one corpus have in common."""
    return re.sub(r"\d+(-of-\d+(-[\da-f]+)?)?", "", str(path))


def _within(path: Path, place: Path) -> Path:
    return path.relative_to(next(each for each in (place, *place.parents) if each in path.parents))
