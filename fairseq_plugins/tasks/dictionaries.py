"""The task's dictionaries and subwords: from a file or a checkpoint, and whether data fits them."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fsdp_mt.corpus.folder import (
    MANIFEST,
    SUBWORD_MODEL,
    TARGET_SUBWORD_MODEL,
    corpus_folders,
    data_folders,
    read_manifest,
)
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.errors import DataError, OptionError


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


def subword_models(args: argparse.Namespace, pairs: Sequence[Pair]) -> list[bytes | None]:
    """The data's for its sources, and the one for its targets if that is another."""
    folders = data_folders(args.data)
    paths = [folders[0] / name for name in (SUBWORD_MODEL, TARGET_SUBWORD_MODEL)]
    if (folders[0] / MANIFEST).is_file() and read_manifest(folders[0]).has_target_model:
        reason = "Its sources and its targets have different subword models"
        corpora = [files for folder in folders for files in corpus_folders(folder).values()]
        if absent := [str(pair) for pair in pairs if not any(c.serves(pair) for c in corpora)]:
            raise DataError(
                f"{args.data} wasn't prepared for {', '.join(absent)}. {reason}, so a direction "
                "can't use the files of its reverse. Name it in `prepare --pairs`."
            )
        if args.enable_reservsed_directions_shared_datasets:
            raise OptionError(
                f"The directions of {args.data} can't share their data. {reason}. Drop "
                "--enable-reservsed-directions-shared-datasets."
            )
        return [path.read_bytes() for path in paths]
    return [path.read_bytes() if path.is_file() else None for path in paths]


def fuller(own: Subwords | None, theirs: Subwords) -> Subwords:
    """A checkpoint's, if the data has none, or if it was prepared before pieces were added."""

    def pieces(subwords: Subwords) -> set[tuple[int, str | None]]:
        sides = enumerate((subwords, subwords.target))
        return {(side, piece) for side, each in sides for piece in each.pieces()}

    return theirs if own is None or pieces(own) < pieces(theirs) else own
