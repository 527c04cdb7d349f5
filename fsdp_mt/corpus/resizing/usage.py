"""Finds the symbols and the languages that data folders use, in all their corpora and splits."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.binary import DatasetReader, DictionaryCache, inode
from fsdp_mt.corpus.folder import corpus_folders, dictionary_file, file_names
from fsdp_mt.errors import DataError

_INDEX = re.compile(r"(.+\.\w+-\w+\.(\w+))\.idx")
_SENTENCES_AT_ONCE = 100_000


class Usage(NamedTuple):
    symbols: set[str]
    languages: set[str]


def survey(folders: Sequence[Path], vocabularies: Sequence[list[str]]) -> Usage:
    """`vocabularies` are a model's. Each dictionary must agree with one, as far as both go."""
    usage, seen, dictionaries = Usage(set(), set()), set(), DictionaryCache()
    for folder in folders:
        if not (files := list(_files(folder))):
            raise DataError(
                f"{folder} has no binarized text. Make it with `fsdp-mt prepare --model MODEL`."
            )
        for language in sorted({language for _, language in files}):
            path = dictionary_file(folder, language)
            symbols = dictionaries.read(path)
            _check_dictionary(path, symbols, vocabularies)
            is_used = np.zeros(len(symbols), bool)
            for prefix in (prefix for prefix, code in files if code == language):
                if (identity := inode(f"{prefix}.bin")) not in seen:
                    seen.add(identity)
                    _mark(prefix, is_used)
            usage.symbols.update(symbols[number] for number in np.flatnonzero(is_used))
            usage.languages.add(language)
    return usage


def _files(folder: Path) -> Iterator[tuple[Path, str]]:
    """The prefix and the language of each."""
    for path, _ in corpus_folders(folder).values() if folder.is_dir() else ():
        for match in filter(None, map(_INDEX.fullmatch, sorted(file_names(path)))):
            yield path / match[1], match[2]


def _check_dictionary(path: Path, symbols: list[str], vocabularies: Sequence[list[str]]) -> None:
    if not any(symbols[: len(own)] == own[: len(symbols)] for own in vocabularies):
        raise DataError(
            f"{path} is not the model's dictionary. Make the data with `fsdp-mt prepare --model "
            "MODEL`."
        )


def _mark(prefix: Path, is_used: np.ndarray) -> None:
    reader = DatasetReader.open(prefix)
    if reader is None:
        raise DataError(f"{prefix}.idx is not in the mmap format. Binarize the text in that one.")
    for start in range(0, reader.sentences, _SENTENCES_AT_ONCE):
        tokens, _ = reader.read(start, min(start + _SENTENCES_AT_ONCE, reader.sentences))
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < len(is_used):
            raise DataError(f"{reader.tokens} has ids that its dictionary lacks. Prepare it again.")
        is_used[tokens] = True
