"""Where results are written. Every place is checked before any time is spent."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError
from fsdp_mt.scoring.references import EvalSet

_SAVED = re.compile(r"(\w+)-(\w+)\.(?:src|ref\d+|hyp|against)")


def check_result_file(flag: str, path: Path, suffixes: Collection[str], overwrite: bool) -> None:
    if path.suffix.lower() not in suffixes:
        *others, last = suffixes
        raise OptionError(
            f"{flag} {path} doesn't say its format. End the name in {', '.join(others)} or {last}."
        )
    if path.is_dir():
        raise OptionError(f"{flag} {path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise OptionError(f"{flag} {path} exists already. Give --overwrite, or another name.")
    _check_writable(flag, path, path.parent)


def _check_writable(flag: str, path: Path, folder: Path) -> None:
    """The folder is made later if it is missing."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise OptionError(f"{flag} {path} needs a folder at {nearest}. Choose another place.")
    if not os.access(place := path if path.is_file() else nearest, os.W_OK):
        raise OptionError(f"{flag} {path} can't be written: {place} is read-only. Choose another.")


class SavedTranslations:
    """A folder with PAIR.src, PAIR.ref1 and so on, PAIR.hyp, and perhaps PAIR.against."""

    def __init__(self, folder: Path, pairs: Collection[Pair], overwrite: bool) -> None:
        _check_writable("--save", folder, folder)
        self._folder = folder
        self._earlier: dict[Pair, list[Path]] = {}
        for path in sorted(folder.glob("*")):
            if (match := _SAVED.fullmatch(path.name)) and (pair := Pair(*match.groups())) in pairs:
                if not overwrite:
                    raise OptionError(
                        f"--save would replace {path}. Give --overwrite, or another folder."
                    )
                self._earlier.setdefault(pair, []).append(path)

    def keep(self, pair: Pair, test: EvalSet, outputs: Sequence[str]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._earlier.pop(
            pair, ()
        ):  # all, or an old reference could pass for a new one
            path.unlink(missing_ok=True)
        self._write(f"{pair}.hyp", outputs)
        self._write(f"{pair}.src", test.sources)
        for number, lines in enumerate(test.references, 1):
            self._write(f"{pair}.ref{number}", lines)

    def keep_against(self, pair: Pair, outputs: Sequence[str]) -> None:
        self._write(f"{pair}.against", outputs)

    def _write(self, name: str, lines: Iterable[str]) -> None:
        with (self._folder / name).open("x", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
