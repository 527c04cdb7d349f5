"""Puts a data folder in place whole, or not at all."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsdp_mt.corpus.folder import (
    CORPORA,
    DRAFTS,
    LOCK,
    MANIFEST,
    PENDING,
    REPORT,
    SUBWORD_MODEL,
    TARGET_SUBWORD_MODEL,
    is_pending,
    read_manifest,
)
from fsdp_mt.errors import DataError
from fsdp_mt.serialization.folder_lock import is_abandoned

_SPLIT = r"(train|valid|test)\.\w+-\w+\.\w+"
_OUR_FILE = re.compile(rf"dict\.\w+\.txt|{_SPLIT}\.(bin|idx)|raw|raw/{_SPLIT}")
_OUR_FOLDER = re.compile(rf"{CORPORA}(/\w+(/raw)?)?")


def check_free(out: Path, overwrite: bool) -> None:
    """Refuse `out` if writing it would lose anything that the user hasn't agreed to lose."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / MANIFEST).is_file():
        raise DataError(f"{out} exists already, and is not a data folder. Choose another --out.")
    if not overwrite:
        raise DataError(f"{out} exists already. Give --overwrite, or choose another --out.")
    refuse_inner_corpus(out)
    corpora = read_manifest(out).corpora  # refuses a manifest that isn't ours
    for draft in out.glob(f"{DRAFTS}*"):
        if not is_abandoned(draft / LOCK):
            raise DataError(
                f"Another job is adding to {out}. Let it end, or if it is dead, remove {draft}."
            )
    for path in out.rglob("*"):
        if not _is_ours(path, path.relative_to(out), corpora):
            raise DataError(
                f"--overwrite would remove {path}, which `prepare` didn't write. Move it away, or "
                "choose another --out."
            )


def refuse_inner_corpus(out: Path) -> None:
    """It shares a vocabulary, a lock and the validation sets with the folder around it."""
    place = out.resolve()
    if place.parent.name == CORPORA and ((home := place.parents[1]) / MANIFEST).is_file():
        raise DataError(
            f"{out} is a corpus of {home}. To change it, give --add --corpus {place.name} "
            f"--out {home}."
        )


def _is_ours(path: Path, within: Path, corpora: Sequence[str]) -> bool:
    first, *rest = within.parts
    if first in (LOCK, PENDING) or first.startswith(DRAFTS) or is_pending(path):
        return True  # a killed job left it
    if _OUR_FOLDER.fullmatch(within.as_posix()):
        return path.is_dir()
    name = "/".join(rest[1:] if first == CORPORA and rest[0] in corpora else within.parts)
    usual = (MANIFEST, REPORT, SUBWORD_MODEL, TARGET_SUBWORD_MODEL)
    return name in usual or bool(_OUR_FILE.fullmatch(name))


@contextlib.contextmanager
def drafted(out: Path, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and one for files that don't last."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    draft, old = scratch / "new", scratch / "old"  # mkdtemp's own folder is private to the user
    try:
        draft.mkdir()
        yield draft, scratch
        check_free(out, overwrite)  # hours may have passed
        if (out / MANIFEST).is_file():
            out.rename(old)
        draft.replace(out)
    finally:
        if old.exists() and draft.exists():
            old.rename(out)
        shutil.rmtree(scratch)
