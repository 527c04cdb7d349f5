"""The files of a data folder."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import DataError

FORMAT_VERSION = 2
MANIFEST = "prepared.json"
REPORT = "report.json"
SUBWORD_MODEL = "spm.model"
TARGET_SUBWORD_MODEL = f"target.{SUBWORD_MODEL}"  # only where the targets have their own
MAIN_CORPUS = "main"
CORPORA = "corpora"  # with a folder for each corpus but the first
CORPUS_NAME = re.compile(r"\w+")
SPLITS = ("train", "valid", "test")

# What `prepare --add` keeps in the folder while it runs.
LOCK = ".lock"
DRAFTS = ".adding-"  # how their names start
PENDING = ".commit"


@dataclass(frozen=True)
class Manifest:
    """The content of prepared.json."""

    pairs: Sequence[Pair]
    corpus: str | None = None  # None in a folder whose only corpus has the default name
    splits: Mapping[str, Sequence[Pair]] | None = None  # None where each split has all the pairs
    corpora: Sequence[str] = ()  # the others
    has_target_model: bool = False  # and so no direction can read the files of its reverse

    def pairs_of(self, split: str) -> Sequence[Pair]:
        """The directions that were prepared for it, if the folder has that split at all."""
        return self.pairs if self.splits is None else self.splits.get(split, ())

    @functools.cached_property
    def served(self) -> frozenset[Pair]:
        """One with only validation or test text would be trained on the files of its reverse."""
        trained = set(self.pairs_of("train"))
        return frozenset(p for p in self.pairs if p in trained or p.reversed() not in trained)

    def text(self) -> str:
        """With the lowest version whose readers don't misread the folder."""
        is_plain = len(self.served) == len(self.pairs) and not self.has_target_model
        version = 1 if is_plain and not self.corpora else 2
        splits = {split: list(map(str, pairs)) for split, pairs in (self.splits or {}).items()}
        content = {"format_version": version, "pairs": list(map(str, self.pairs))}
        more: dict[str, Any] = {"corpus": self.corpus, "splits": splits, "corpora": self.corpora}
        more |= {"has_target_model": self.has_target_model}
        return json.dumps(content | {k: v for k, v in more.items() if v}, indent=2) + "\n"


class CorpusFiles(NamedTuple):
    path: Path  # the folder of its SPLIT.PAIR.LANG files
    pairs: frozenset[Pair] | None  # None for all that have files, in either direction

    def serves(self, pair: Pair) -> bool:
        return self.pairs is None or pair in self.pairs


def corpus_folders(folder: Path) -> dict[str, CorpusFiles]:
    """The corpora of a data folder, by name. The first is the one that fairseq's loader reads."""
    if not (folder / MANIFEST).is_file():
        return {MAIN_CORPUS: CorpusFiles(folder, None)}
    if (first := read_manifest(folder)).corpus is None:
        return {MAIN_CORPUS: CorpusFiles(folder, first.served if first.has_target_model else None)}
    corpora = {first.corpus: CorpusFiles(folder, first.served)}
    for name in sorted(first.corpora):
        path = folder / CORPORA / name
        if not (path / MANIFEST).is_file():
            raise DataError(
                f"{path / MANIFEST} is missing, though {folder} has the corpus {name}. Copy or "
                "prepare the data again."
            )
        corpora[name] = CorpusFiles(path, read_manifest(path).served)
    return corpora


def file_names(folder: Path) -> set[str]:
    """What the folder has, without what a job has not committed."""
    with os.scandir(folder) as entries:
        return {
            entry.name
            for entry in entries
            if not entry.is_symlink() or os.path.exists(entry) or not is_pending(Path(entry))
        }


def is_pending(path: Path) -> bool:
    """Whether it is one of the symbolic links by which `prepare --add` commits its files."""
    try:
        return PENDING in path.readlink().parts
    except OSError:
        return False


def dictionary_file(folder: Path, language: str) -> Path:
    return folder / f"dict.{language}.txt"


def data_folders(data: object) -> list[Path]:
    """The folders that a task's `data` joins with colons. The first has the dictionaries."""
    return [Path(folder) for folder in str(data).split(os.pathsep)] if data else []


def binarized_pairs(folder: Path, split: str) -> set[Pair]:
    """The directions for which the folder has a split in fairseq's format, whoever wrote it."""
    index = re.compile(rf"{re.escape(split)}\.([^.-]*)-([^.-]*)\..*\.idx")
    matches = map(index.fullmatch, file_names(folder) if folder.is_dir() else ())
    pairs = {Pair(*match.groups()) for match in matches if match}
    # Two directions with the same corpus share their files, and fairseq finds the reverse ones.
    listed = read_manifest(folder).pairs_of(split) if (folder / MANIFEST).is_file() else []
    return pairs | {pair for pair in listed if pair.reversed() in pairs}


def raw_files(folder: Path, split: str, pair: Pair) -> tuple[Path, Path]:
    """The source and the reference, as text. Beside the binary files, fairseq would load these."""
    source, target = (folder / "raw" / f"{split}.{pair}.{language}" for language in pair)
    return source, target


def prepared_pairs(folder: Path) -> list[Pair]:
    """The directions of a folder that `fsdp-mt prepare` wrote."""
    return list(read_manifest(folder).pairs)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise DataError(
            f"{folder} has no {MANIFEST}, and so no raw references. Make it with `fsdp-mt prepare`."
        )
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise DataError(f"{folder} was prepared by a newer fsdp-mt. Upgrade this one.")
        return _parsed(manifest)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged. Prepare the data again.") from error


def _parsed(manifest: dict[str, Any]) -> Manifest:
    corpus, corpora = manifest.get("corpus"), manifest.get("corpora", [])
    names: list[Any] = [corpus, *corpora] if corpus or corpora else []
    if not all(map(CORPUS_NAME.fullmatch, names)):
        raise ValueError(names)
    splits = {
        name: parse_pairs(",".join(each)) for name, each in manifest.get("splits", {}).items()
    }
    pairs = parse_pairs(",".join(manifest["pairs"]))
    return Manifest(pairs, corpus, splits or None, corpora, bool(manifest.get("has_target_model")))
