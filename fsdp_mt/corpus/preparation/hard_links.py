"""Stores identical files once."""

import collections
import filecmp
import os
import shutil
from pathlib import Path

_END_BYTES = 512


def link_or_copy(source: Path, target: Path) -> None:
    """Some file systems have no hard links, and all limit their number."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except FileExistsError:
        raise
    except OSError:
        shutil.copyfile(source, target)


class IdenticalFiles:
    """Makes each finished file a hard link to an earlier one with the same bytes, if any."""

    def __init__(self) -> None:
        self._alike: dict[tuple[int, bytes], list[Path]] = collections.defaultdict(list)

    def add(self, path: Path) -> None:
        with path.open("rb") as file:
            start, size = file.read(_END_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _END_BYTES))
            alike = self._alike[size, start + file.read()]
        if same := next((each for each in alike if filecmp.cmp(each, path, shallow=False)), None):
            path.unlink()
            link_or_copy(same, path)
        else:
            alike.append(path)
