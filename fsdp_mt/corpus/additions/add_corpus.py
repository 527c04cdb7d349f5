"""Prepares text in a draft of its own, and takes the folder's lock only to begin and to commit."""

import contextlib
import filecmp
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fsdp_mt.corpus.additions import transaction
from fsdp_mt.corpus.additions.addition import (
    Addition,
    Standing,
    check_room,
    standing_corpora,
    validated_pairs,
)
from fsdp_mt.corpus.additions.merging import merge, place_of
from fsdp_mt.corpus.additions.reserved_text import RawFile, hashes_in, reserved_files
from fsdp_mt.corpus.binary import read_dictionary
from fsdp_mt.corpus.draft import refuse_inner_corpus
from fsdp_mt.corpus.folder import (
    DRAFTS,
    LOCK,
    MAIN_CORPUS,
    MANIFEST,
    SUBWORD_MODEL,
    dictionary_file,
)
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.preparation.prepare_options import Fate, FilterOptions
from fsdp_mt.corpus.preparation.report import Report, describe_filters
from fsdp_mt.corpus.preparation.split_files import SplitFiles
from fsdp_mt.corpus.preparation.splits import Reserved, drop_reserved, gather_splits
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import DataError
from fsdp_mt.serialization.folder_lock import is_abandoned, locked


def add(
    reading: ReadOptions,
    paths: Mapping[str, Sequence[str]],
    out: Path,
    filters: FilterOptions,
    *,
    corpus: str = MAIN_CORPUS,
    overwrite: bool = False,
    worker_count: int | None = None,
) -> Report:
    """Add to the data folder `out`, whole or not at all. `paths` has the corpora of each split."""
    if not (out / MANIFEST).is_file():
        raise DataError(
            f"{out} has no {MANIFEST}, and --add needs a folder from `fsdp-mt prepare`. Prepare "
            "its first corpus without --add."
        )
    refuse_inner_corpus(out)
    addition = Addition(corpus, reading.pairs, [name for name in paths if paths[name]], overwrite)

    def to_keep_apart(corpora: Mapping[str, Standing]) -> set[RawFile]:
        is_off = "train" not in addition.splits or Fate.IN_VALID_OR_TEST in filters.keep
        return set() if is_off else reserved_files(corpora, addition)

    with contextlib.ExitStack() as stack:
        with _turn(out) as corpora:
            _remove_dead_drafts(out)
            check_room(out, corpora, addition)
            known = to_keep_apart(corpora)
            scratch = stack.enter_context(_draft(out))
        new = transaction.begin(scratch / "stage")
        symbols = _symbols(next(iter(corpora.values())), reading.pairs)
        subwords = Subwords.load_both(out / SUBWORD_MODEL)
        found = {name: find_corpora(paths[name], reading) for name in addition.splits}
        reserved = Reserved(
            hashes_in(known, "test"), hashes_in(known, "valid"), validated_pairs(corpora, addition)
        )
        with contextlib.closing(WorkerPool(worker_count)) as workers:
            splits = gather_splits(found, filters, scratch, workers, reserved)
            files = SplitFiles(splits, subwords, symbols, scratch, workers)
        held_out = [p for split in splits if split.takes == Fate.HELD_OUT for p in split.directions]

        while True:
            (place := new / place_of(corpus, corpora)).mkdir(parents=True, exist_ok=True)
            summary = {"filters": describe_filters(filters)} | files.write(place)
            with _turn(out) as corpora:
                check_room(out, corpora, addition, held_out)
                # Other jobs may have added sets since. If this one has their text, it writes anew.
                known |= (recent := to_keep_apart(corpora) - known)
                if not drop_reserved(splits, hashes_in(recent, "valid", "test")):
                    merge(new, corpora, addition, summary)
                    transaction.commit(scratch / "stage", out)
                    return summary
            shutil.rmtree(new)


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[dict[str, Standing]]:
    """Wait for the folder's lock, and clear up after a job that was killed while it held it."""
    with locked(folder / LOCK, wait=True):
        transaction.settle(folder)
        yield standing_corpora(folder)


def _remove_dead_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{DRAFTS}*"):
        if is_abandoned(draft / LOCK):
            shutil.rmtree(draft, ignore_errors=True)  # its job may be removing it too


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """Enter it under the folder's lock, so that no job sees a draft before that has its own."""
    draft = folder / f"{DRAFTS}{uuid.uuid4().hex}"
    try:
        with locked(draft / LOCK):
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _symbols(first: Standing, pairs: Sequence[Pair]) -> list[str]:
    """Those of the folder's dictionary, which is the same for every language."""
    dictionary = first.dictionary
    symbols = read_dictionary(dictionary)
    for path in sorted({dictionary_file(first.path, code) for pair in pairs for code in pair}):
        is_another_file = path.exists() and not path.samefile(dictionary)
        if is_another_file and not filecmp.cmp(path, dictionary, shallow=False):
            raise DataError(
                f"{path} differs from {dictionary}, and --add needs one dictionary for all "
                "languages. Copy or prepare the data again."
            )
    return symbols
