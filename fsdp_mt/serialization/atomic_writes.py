"""Writes a checkpoint under several names, so that each is at all times the old or the new whole.

Everything is first written to a hidden folder, and synced. One rename for each name then commits
it: of the full file, or of the index of shards that are already in place.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fsdp_mt.distributed import collectives
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization import shard_files, torch_files


def write_checkpoint(
    index: dict[str, Any] | None,
    shard: dict[str, Any] | None,
    paths: Sequence[Path],
    draft: Path,
    group: Any,
) -> None:
    """Every rank calls this, and all raise if one fails. Only rank 0 gives the `index`.

    Args:
        paths: the names to give the checkpoint, in this order. They are in one folder.
        draft: a new folder in that one, with the same name on all ranks.
    """
    try:
        with _all_or_none(paths[-1], group):
            if shard is not None:
                draft.mkdir(parents=True, exist_ok=True)
                torch_files.write(shard, draft / shard["name"])
        with _all_or_none(paths[-1], group):
            if index is not None:
                draft.mkdir(parents=True, exist_ok=True)
                _commit(index, paths, draft)
    finally:
        if index is not None:
            shutil.rmtree(draft, ignore_errors=True)


def remove_checkpoint(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_shards(path, keep=())


def _commit(index: dict[str, Any], paths: Sequence[Path], draft: Path) -> None:
    names = index.get("shards", ())
    if missing := [name for name in names if not (draft / name).is_file()]:
        raise OSError(f"rank 0 can't see {missing[0]}, so the ranks don't share the folder")
    torch_files.write(index, draft / paths[0].name)
    # Copies, not links: saving over one name, as scripts do, must leave the others alone.
    for path in paths[1:]:
        torch_files.duplicate(draft / paths[0].name, draft / path.name)
    for path in paths if names else ():
        _link_shards(names, draft, shard_files.folder_of(path))

    for path in paths:
        os.replace(draft / path.name, path)
        torch_files.sync(path.parent)
        _remove_shards(path, keep=names)


def _link_shards(names: Sequence[str], draft: Path, folder: Path) -> None:
    _make_our_own(folder)
    folder.mkdir(exist_ok=True)
    for name in names:
        try:
            os.link(draft / name, folder / name)
        except OSError:  # a file system without hard links
            torch_files.duplicate(draft / name, folder / name)
    torch_files.sync(folder)
    torch_files.sync(folder.parent)


def _remove_shards(path: Path, keep: Sequence[str]) -> None:
    folder = shard_files.folder_of(path)
    _make_our_own(folder)
    for shard in folder.glob("*-rank*.pt"):
        if shard.name not in keep:
            shard.unlink()
    with contextlib.suppress(OSError):  # unless it is empty
        folder.rmdir()


def _make_our_own(folder: Path) -> None:
    """Turn a link to another run's shards into a folder of links, so that those stay untouched."""
    if folder.is_symlink():
        targets = list(folder.resolve().glob("*"))
        folder.unlink()
        folder.mkdir()
        for target in targets:
            (folder / target.name).symlink_to(target)


@contextlib.contextmanager
def _all_or_none(path: Path, group: Any) -> Iterator[None]:
    """Wait for every rank, and raise on all of them if any has met an error of the system."""
    problem = None
    try:
        yield
    except OSError as error:
        problem = error.strerror or str(error)
    for reason in collectives.all_gather_objects(problem, group):
        if reason:
            raise CheckpointError(
                f"Can't save {path}: {reason}. The earlier checkpoints are whole. Make sure that "
                "every rank can write there and has room, and run the command again."
            )
