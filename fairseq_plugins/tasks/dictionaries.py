"""The task's dictionaries: from a file or a checkpoint, and whether data fits them."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fsdp_mt.corpus.folder import data_folders
from fsdp_mt.errors import DataError


def load(extra_symbols: Iterable[str], path: str) -> Dictionary:
    dictionary = Dictionary.load(path)
    for symbol in extra_symbols:
        dictionary.add_symbol(symbol)
    return dictionary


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
    for name, side, own in zip(files, languages, dictionaries, strict=True):
        usual = (folder / f"dict.{code}.txt" for folder in folders for code in sorted(set(side)))
        for path in [Path(name)] if name else filter(Path.is_file, usual):
            symbols = Dictionary.load(str(path)).symbols
            if symbols != own.symbols[: len(symbols)]:
                raise DataError(
                    f"{path} is not the model's dictionary. Binarize the data with the model's."
                )
