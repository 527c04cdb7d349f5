"""Puts several files into a folder at one instant, as any reader sees it.

The folder's PENDING has the `new` files, hard links to the `old` ones that they replace, and a
symbolic link `live` to one of the two. Each name in the folder first becomes a symbolic link
through `live`, which changes nothing for a reader: a new name leads nowhere. One rename then turns
`live` from old to new. Last, the files take the place of their links.

Callers hold the folder's lock.
"""

import contextlib
import os
import shutil
from pathlib import Path

from fsdp_mt.corpus.folder import PENDING, is_pending
from fsdp_mt.corpus.preparation.hard_links import link_or_copy
from fsdp_mt.errors import DataError


def begin(stage: Path) -> Path:
    """The folder for the new files. `stage` must be on the file system of their destination."""
    (stage / "new").mkdir(parents=True)
    try:
        (stage / "live").symlink_to("old")
    except OSError as error:
        raise DataError(
            f"--add needs symbolic links, and can't make one in {stage}: {error.strerror}. Put the "
            "data folder on another file system."
        ) from error
    return stage / "new"


def commit(stage: Path, folder: Path) -> None:
    names = _files_in(stage / "new")
    for name in names:
        if (folder / name).exists():
            link_or_copy(folder / name, stage / "old" / name)
    pending = folder / PENDING
    try:
        stage.rename(pending)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            way = os.path.relpath(pending.resolve(), (folder / name).parent.resolve())
            _point(folder / name, Path(way, "live", name), pending)
        _point(pending / "live", Path("new"), pending)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Leave plain files with what readers see now, also after a kill in any step, even in this."""
    pending = folder / PENDING
    if not pending.exists():
        return
    for name in _files_in(pending / "new"):
        path, live = folder / name, pending / "live" / name
        if is_pending(path) and live.exists():
            live.replace(path)
        elif is_pending(path):
            path.unlink()
        for parent in name.parents[:-1]:
            with contextlib.suppress(OSError):  # it goes only if it is empty
                (folder / parent).rmdir()
    shutil.rmtree(pending)


def _point(link: Path, target: Path, pending: Path) -> None:
    (pending / "link").symlink_to(target)
    (pending / "link").replace(link)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
