"""Lists the files of a folder, an archive or a pattern, which all stand for each other."""

import fnmatch
import glob
import re
from pathlib import Path

from fsdp_mt.corpus.compression import (
    archive_around,
    archived_files,
    is_archive,
    without_compression,
)
from fsdp_mt.corpus.readers.formats import format_by_suffix
from fsdp_mt.errors import DataError

_HIDDEN = (".", "_", "~$")  # as in .git, __MACOSX, Spark's _SUCCESS and Excel's lock files
_NOTICE = re.compile(r"(?i)(readme|licen[cs]e|copying|citation|changelog)(?![a-z])")
_METADATA = re.compile(  # of FLORES and Hugging Face, and vocabularies that look like parallel text
    r"(?i)(metadata(_\w+)?|dataset_(infos?|dict))\.(tsv|csv|json)|dict\.[\w-]+\.txt|vocab\.[\w.-]+"
)


def files_at(place: Path) -> list[Path] | None:
    """Those that may hold sentences, at any depth and in order. None for any other path."""
    if (files := _below(place)) is not None:
        root = place
    elif "*" in str(place) and not place.exists():
        root = next(parent for parent in place.parents if "*" not in str(parent))
        files = _matching(place, root)
    else:
        return None
    chosen = {
        without_compression(path): path
        for path in sorted(files, reverse=True)  # a plain file wins over its compressed copy
        if not _is_about_the_data(path)
        and not any(part.startswith(_HIDDEN) for part in path.relative_to(root).parts)
    }
    return sorted(chosen.values(), key=_in_counting_order)


def only_file(path: Path) -> Path:
    """The file itself. An archive stands for its one file, as if that were only compressed."""
    if not is_archive(path):
        return path
    if len(files := files_at(path) or []) != 1:
        example = f", like {files[0]}" if files else ""
        raise DataError(
            f"{path} holds {len(files):,} files, where one is needed. Name one{example}."
        )
    return files[0]


def files_with_stem(stem: Path) -> list[Path]:
    """STEM.*"""
    if archive := archive_around(stem):
        beside = [path for path in archived_files(archive) if path.parent == stem.parent]
    else:
        beside = [
            path for path in stem.parent.glob(f"{glob.escape(stem.name)}.*") if path.is_file()
        ]
    return [path for path in beside if path.name.startswith(f"{stem.name}.")]


def _is_about_the_data(path: Path) -> bool:
    """README.md.xlf is a translation like any other."""
    is_notice = _NOTICE.match(path.name) and not format_by_suffix(path)
    return bool(is_notice or _METADATA.fullmatch(path.name))


def _below(place: Path) -> list[Path] | None:
    if place.is_dir():
        # A broken link is listed, so that a missing shard is an error.
        return [path for path in place.rglob("*") if path.is_file() or not path.exists()]
    if archive := place if is_archive(place) else archive_around(place):
        files = [path for path in archived_files(archive) if place in path.parents]
        return files if files or archive == place else None
    return None


def _matching(pattern: Path, root: Path) -> list[Path]:
    if root.is_dir():
        found = root.glob(re.sub(r"\*+", "*", str(pattern.relative_to(root))))
        return [
            file for path in found for file in (_below(path) if path.is_dir() else [path]) or []
        ]
    return [path for path in _below(root) or [] if _matches(path, pattern)]


def _matches(path: Path, pattern: Path) -> bool:
    """Whether the file fits, or a folder that holds it. A star stays within one name."""
    names = zip(path.parts, pattern.parts, strict=False)
    return len(path.parts) >= len(pattern.parts) and all(fnmatch.fnmatchcase(*n) for n in names)


def _in_counting_order(path: Path) -> list[str]:
    """So that part-2 comes before part-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
