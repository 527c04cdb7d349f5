"""The task's dictionaries: from a file or a checkpoint, and whether data fits them."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fsdp_mt.corpus.folder import data_folders
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.errors import DataError


class Loader:
    """Each language has a file, and files with the same content give one dictionary."""

    def __init__(self, extra_symbols: Iterable[str] = ()) -> None:
        self._extra_symbols = list(extra_symbols)
        self._loaded: dict[bytes, Dictionary] = {}

    def __call__(self, path: str) -> Dictionary:
        content = Path(path).read_bytes()
        # There are few, and comparing with each is quicker than hashing.
        found = next((each for known, each in self._loaded.items() if known == content), None)
        if found is None:
            found = self._loaded[content] = Dictionary.load(path)
            for symbol in self._extra_symbols:
                found.add_symbol(symbol)
        return found


def add_tags(dictionaries: Iterable[Dictionary], corpora: Sequence[str]) -> None:
    """After all symbols, language tokens included. A tag that is there already keeps its id."""
    for dictionary in dictionaries:
        for name in corpora:
            dictionary.add_symbol(tag_symbol(name))


def of_symbols(symbols: list[str]) -> Dictionary:
    dictionary = Dictionary()
    for symbol in symbols[dictionary.nspecial :]:
        dictionary.add_symbol(symbol, overwrite=True)
    return dictionary


def named(args: argparse.Namespace) -> list[str | None]:
    """The files of the source's and the target's, where options name them."""
    return [name or args.fixed_dictionary for name in (args.source_dict, args.target_dict)]


def check_data(task: Any, files: Sequence[str | None]) -> None:
    """Refuse binarized data whose numbers mean other words than the model's."""
    folders = data_folders(task.args.data)[:1]
    languages = (task.source_langs, task.target_langs)
    dictionaries = (task.source_dictionary, task.target_dictionary)
    load = Loader()
    for name, side, own in zip(files, languages, dictionaries, strict=True):
        usual = (folder / f"dict.{code}.txt" for folder in folders for code in sorted(set(side)))
        for path in [Path(name)] if name else filter(Path.is_file, usual):
            symbols = load(str(path)).symbols
            if symbols != own.symbols[: len(symbols)]:
                raise DataError(
                    f"{path} is not the model's dictionary. Binarize the data with the model's."
                )
