"""Finds the files of a data folder that are missing, cut, overwritten or from another corpus."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsdp_mt.corpus.binary import EOS, DatasetReader, DictionaryCache, inode
from fsdp_mt.corpus.folder import (
    MANIFEST,
    REPORT,
    corpus_folders,
    dictionary_file,
    file_names,
    read_manifest,
)
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import DataError

_FILE_NAME = re.compile(r"(.+)\.(\w+)-(\w+)\.(\2|\3)\.(?:bin|idx)")
_PADDING = re.compile(r"madeupword\d+")
_BLOCK = 4096  # sentences in one read
_SAMPLED_BLOCKS = 5  # from the first to the last
# A run with thousands of files samples so many, then reads the end of so many more, and checks
# only the lengths of the others.
_SAMPLED_FILES, _GLANCED_FILES, _GLANCE = 100, 1000, 64


class Fault(NamedTuple):
    cause: str  # it names the file
    remedy: str = "Copy or prepare the data again."


def _first_difference(ours: Sequence[str], theirs: Sequence[str]) -> int | None:
    """The first id that has another symbol in each. Our text has none of fairseq's padding."""
    if ours is theirs:
        return None
    for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other and not _PADDING.fullmatch(own):
            return number
    return None


@dataclass
class _Known:
    """What has been read, so that hard links and copies are not read again."""

    dictionaries: DictionaryCache = field(default_factory=DictionaryCache)
    sentences: dict[object, int] = field(default_factory=dict)  # of each sound dataset


class FolderCheck:
    """Reads a few blocks of each file, or with `whole` all of them."""

    def __init__(self, folder: Path, whole: bool = False, known: _Known | None = None) -> None:
        self.folder, self._whole, self._known = folder, whole, known or _Known()
        self._is_prepared = (folder / MANIFEST).is_file()
        self.symbols: Callable[[Path], list[str]] = functools.cache(self._read_symbols)
        self.dictionary: Callable[[str], Path] = functools.cache(
            functools.partial(dictionary_file, folder)
        )

    @functools.cached_property
    def corpora(self) -> set[tuple[str, Pair]]:
        """The splits and directions that have files here, or that `prepare` wrote files for."""
        matches = map(_FILE_NAME.fullmatch, file_names(self.folder))
        found = {(match[1], Pair(match[2], match[3])) for match in matches if match}
        if not self._is_prepared:
            return found
        manifest = read_manifest(self.folder)
        for split in manifest.splits or self._report.get("splits", ("train", "valid")):
            entries = self._report.get("splits", {}).get(split, {})
            for pair in manifest.pairs_of(split):
                shares_files = entries.get(str(pair)) == entries.get(str(pair.reversed()))
                is_listed = manifest.splits or not entries or str(pair) in entries
                if is_listed and not (shares_files and (split, pair.reversed()) in found):
                    found.add((split, pair))
        return found

    @functools.cached_property
    def named_corpora(self) -> dict[str, "FolderCheck"]:
        """This check, and one for each corpus in a folder of its own. They share what they read."""
        return {
            name: self if path == self.folder else FolderCheck(path, self._whole, self._known)
            for name, (path, _) in corpus_folders(self.folder).items()
        }

    def problems(self) -> Iterator[Fault]:
        """Those of all corpora, each against the folder's own dictionaries."""
        for check in self.named_corpora.values():
            corpora = sorted(check.corpora)
            languages = sorted({language for _, pair in corpora for language in pair})
            for language in languages if check is not self else ():
                if not (own := check.dictionary(language)).is_file():
                    yield Fault(f"{own} is missing.")
                yield from check.vocabulary_problems(language, self.dictionary(language))
            for split, pair in corpora:
                yield from check.corpus_problems(split, pair, self.dictionary)

    def vocabulary_problems(self, language: str, used: Path) -> Iterator[Fault]:
        """Whether the ids of this folder would mean other symbols in the dictionary `used`."""
        own = self.dictionary(language)
        if own == used or not (own.is_file() and used.is_file()):
            return
        try:
            ours, theirs = self.symbols(own), self.symbols(used)
        except (DataError, OSError) as error:
            yield Fault(str(error))
            return
        if (number := _first_difference(ours, theirs)) is not None:
            yield Fault(
                f"{self.folder} has another vocabulary than {used}: id {number:,} is "
                f"{ours[number]!r} in {own.name}, and not {theirs[number]!r}.",
                "Give all folders one vocabulary, with `fsdp-mt prepare --spm FIRST/spm.model`.",
            )

    def corpus_problems(
        self, split: str, pair: Pair, dictionary_of: Callable[[str], Path], more_symbols: int = 0
    ) -> Iterator[Fault]:
        """The first fault of each side, and whether the sides pair up.

        Args:
            dictionary_of: gives the dictionary that a language's ids are looked up in.
            more_symbols: the number of symbols that the run appends to it.
        """
        sides = []
        for language in pair:
            prefix, dictionary = f"{self.folder}/{split}.{pair}.{language}", dictionary_of(language)
            try:
                size = len(self.symbols(dictionary)) + more_symbols
                if sentences := self._checked_sentences(prefix, dictionary, size):
                    sides.append((f"{prefix}.idx", sentences))
            except DataError as error:
                yield Fault(str(error))
            except FileNotFoundError as error:
                yield Fault(f"{error.filename} is missing.")
            except OSError as error:
                yield Fault(f"{error.filename or prefix}: {error.strerror}.", "Make it readable.")
        if len({sentences for _, sentences in sides}) > 1:
            (source, sources), (target, targets) = sides
            yield Fault(f"{source} has {sources:,} sentences, but {target} has {targets:,}.")

    @functools.cached_property
    def _report(self) -> dict[str, Any]:
        """It only sharpens the check: older folders have none, and training doesn't need it."""
        if self._is_prepared:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                report = json.loads((self.folder / REPORT).read_bytes())
                return {"splits": dict(report["splits"]), "vocabulary": int(report["vocabulary"])}
        return {}

    def _read_symbols(self, path: Path) -> list[str]:
        symbols, written = self._known.dictionaries.read(path), self._report.get("vocabulary", 0)
        # The last symbols are the rarest, so a sample of the text would seldom show their loss.
        if path.parent == self.folder and path.match("dict.*.txt") and len(symbols) < written:
            raise DataError(
                f"{path} has {len(symbols):,} symbols, but was written with {written:,}."
            )
        return symbols

    def _checked_sentences(self, prefix: str, dictionary: Path, size: int) -> int | None:
        """How many the dataset has. None stands for another of fairseq's formats."""
        key = (inode(f"{prefix}.idx"), inode(f"{prefix}.bin"), size)
        if key not in self._known.sentences and (reader := DatasetReader.open(Path(prefix))):
            self._check_tokens(reader, dictionary, size)
            self._known.sentences[key] = reader.sentences
        return self._known.sentences.get(key)

    def _check_tokens(self, reader: DatasetReader, dictionary: Path, size: int) -> None:
        # Other tools may end their sentences otherwise, but then they do so throughout.
        has_eos, stray = self._is_prepared, None
        for start in self._block_starts(reader.sentences):
            tokens, sizes = reader.read(start, min(start + _BLOCK, reader.sentences))
            rows = np.flatnonzero(sizes)
            ends = tokens[sizes.cumsum()[rows] - 1]
            has_eos = has_eos or bool((ends == EOS).any() or (ends == 0).any())
            if stray is None and (ends != EOS).any():
                stray = start + int(rows[ends != EOS][0]) + 1
            if has_eos and stray:
                raise DataError(
                    f"{reader.tokens} is damaged, or doesn't belong to {reader.index.name}: "
                    f"sentence {stray:,} doesn't end with </s>."
                )
            if tokens.size and not 0 <= int(tokens.min()) <= int(tokens.max()) < size:
                unknown = tokens[(tokens < 0) | (tokens >= size)]
                raise DataError(
                    f"{reader.tokens} has the id {unknown[0]:,}, but {dictionary} has only "
                    f"{size:,} symbols."
                )

    def _block_starts(self, sentences: int) -> list[int]:
        if not self._whole and (files := len(self._known.sentences)) >= _SAMPLED_FILES:
            return [max(0, sentences - _GLANCE)] if files < _SAMPLED_FILES + _GLANCED_FILES else []
        if self._whole or sentences <= _BLOCK * _SAMPLED_BLOCKS:
            return list(range(0, sentences, _BLOCK))
        return np.linspace(0, sentences - _BLOCK, _SAMPLED_BLOCKS, dtype=int).tolist()
