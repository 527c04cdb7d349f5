"""Finds the files that go with a checkpoint of stock fairseq, which holds none of them."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fairseq.data import Dictionary

from fairseq_plugins.checkpoints.reading import find_checkpoint
from fsdp_mt.corpus.folder import binarized_pairs, data_folders
from fsdp_mt.errors import CheckpointError, DataError
from fsdp_mt.interop.foreign_files import lfs_pointer

# As they were published. M2M-100's data_dict.128k.txt is the start of its model_dict.128k.txt.
_DICTIONARIES = ("model_dict*.txt", "dict*.txt", "data_dict*.txt")


class Companions(NamedTuple):
    """Those that the user has named."""

    dictionaries: Sequence[Path] = ()  # one for both sides, or the source's and the target's
    subword_model: Path | None = None
    languages: str | None = None  # a list with commas, or a file of one


def find_stock_checkpoint(source: Path) -> Path:
    found = sorted(source.glob("*.pt")) if source.is_dir() else [source]
    return found[0] if len(found) == 1 else find_checkpoint(source)


def places(checkpoint: Path, task: dict[str, Any]) -> list[Path]:
    """The checkpoint's folder, then that of its training data."""
    data = task.get("data")
    folders = data_folders(data)[:1] if isinstance(data, str) else []
    return [checkpoint.parent, *filter(os.path.isdir, folders)]


def find_direction(folders: Sequence[Path]) -> list[str]:
    """That of the training data, which a bilingual run takes without recording it."""
    for folder in folders:
        if len(pairs := binarized_pairs(folder, "train")) == 1:
            return list(*pairs)
    return []


def find_named(name: str | None, folders: Sequence[Path]) -> Path | None:
    """The file of a stored option, which may have been moved along with the checkpoint."""
    candidates = [*(folder / Path(name).name for folder in folders), Path(name)] if name else []
    return next(filter(os.path.isfile, candidates), None)


def find_dictionaries(
    task: dict[str, Any], pair: Sequence[str], folders: Sequence[Path], may_differ: bool
) -> list[Path]:
    """The source's and the target's. If they may differ, neither stands in for the other."""
    names = [f"dict.{code}.txt" for code in pair] or ["dict.txt"]
    paths = [
        _find_dictionary(task.get("fixed_dictionary") or task.get(f"{side}_dict"), name, folders)
        for side, name in (("source", names[0]), ("target", names[-1]))
    ]
    for name, path in zip(names, paths, strict=False):
        if may_differ and path.name in {*names} - {name}:
            raise CheckpointError(
                f"{path.parent} has {path.name}, but no {name}. Name both with --dict, or one if "
                "they are the same."
            )
    return paths


def _find_dictionary(named: str | None, usual: str, folders: Sequence[Path]) -> Path:
    if path := find_named(named, folders):
        return path
    for folder in folders:
        for pattern in (_DICTIONARIES[0], usual, *_DICTIONARIES[1:]):
            if path := _only(sorted(folder.glob(pattern)), "--dict"):
                return path
    raise CheckpointError(f"There is no dictionary in {folders[0]}. Name it with --dict.")


def find_subword_model(folders: Sequence[Path]) -> Path | None:
    found = (_only(sorted(folder.glob("*.model")), "--spm") for folder in folders)
    return next(filter(None, found), None)


def load_dictionary_leniently(path: Path) -> Dictionary:
    """Despite a byte order mark or blank lines, which no run could load from a data folder."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return Dictionary.load(io.StringIO("".join(filter(str.strip, file))))
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise DataError(
            lfs_pointer(path) or f"{path} is not a fairseq dictionary: {reason}"
        ) from error


def read_languages(given: str | Path, sort: bool = True) -> list[str]:
    """Those of a list in its order. Those of a list of pairs are sorted, as by fairseq's task."""
    try:
        text = Path(given).read_text(encoding="utf-8-sig") if os.path.isfile(given) else str(given)
    except UnicodeError as error:
        raise DataError(f"{given} is not a list of languages in UTF-8.") from error
    items = text.replace(",", " ").split()
    codes = [item for item in items if "-" not in item]
    pairs = [item for item in items if "-" in item]
    if pairs and not codes:
        items = list(dict.fromkeys(code for pair in pairs for code in pair.split("-")))
        items = sorted(items) if sort else items
    elif pairs:
        raise DataError(
            f"{given} has both {codes[0]} and {pairs[0]}. List only languages or only pairs. A "
            "hyphen makes a pair, so write a code like zh-TW as zh_TW."
        )
    if fault := next(_faults(items), None):
        raise DataError(
            f"{given} is neither a list of different languages, like en,de, nor a file of one: "
            f"{fault}."
        )
    return items


def _faults(codes: list[str]) -> Iterator[str]:
    for number, code in enumerate(codes):
        if not code.isidentifier():
            yield f"{code[:40]!r} is not a code"
        elif code in codes[:number]:
            yield f"it has {code} twice"
    if len(codes) < 2:
        yield "it has fewer than two"


def _only(paths: Sequence[Path], option: str) -> Path | None:
    if len({path.read_bytes() for path in paths}) > 1:
        names = ", ".join(path.name for path in paths[:4])
        raise CheckpointError(f"{paths[0].parent} has {names}. Choose one with {option}.")
    return paths[0] if paths else None
