"""Puts a data folder in place whole, or not at all."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fsdp_mt.corpus.folder import MANIFEST, REPORT, SUBWORD_MODEL, prepared_pairs
from fsdp_mt.errors import DataError

_SPLIT = r"(train|valid|test)\.\w+-\w+\.\w+"
_OUR_FILE = re.compile(rf"dict\.\w+\.txt|{_SPLIT}\.(bin|idx)|raw|raw/{_SPLIT}")


def check_free(out: Path, overwrite: bool) -> None:
    """Refuse `out` if writing it would lose anything that the user hasn't agreed to lose."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / MANIFEST).is_file():
        raise DataError(f"{out} exists already, and is not a data folder. Choose another --out.")
    if not overwrite:
        raise DataError(f"{out} exists already. Give --overwrite, or choose another --out.")
    prepared_pairs(out)  # refuses a manifest that isn't ours
    for path in out.rglob("*"):
        name = path.relative_to(out).as_posix()
        if name not in (MANIFEST, REPORT, SUBWORD_MODEL) and not _OUR_FILE.fullmatch(name):
            raise DataError(
                f"--overwrite would remove {path}, which `prepare` didn't write. Move it away, or "
                "choose another --out."
            )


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
