"""The validation and test sentences of a data folder, which nothing added may train on."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus.additions.addition import Addition, Standing
from fsdp_mt.corpus.folder import raw_files
from fsdp_mt.corpus.preparation.filters import hash_sentences
from fsdp_mt.errors import DataError


class RawFile(NamedTuple):
    split: str
    path: Path
    inode: int  # another one shows that a job has replaced the file


def reserved_files(corpora: Mapping[str, Standing], addition: Addition) -> set[RawFile]:
    """Those of all corpora, but for the sets that the addition replaces."""
    return {file for name, corpus in corpora.items() for file in _files(name, corpus, addition)}


def hashes_in(files: Collection[RawFile], *splits: str) -> np.ndarray:
    distinct = {(f.path.parent, f.inode): f.path for f in files if f.split in splits}
    # Not by `read_lines`, which would take a sentence's first character for a byte-order mark.
    texts = (path.read_bytes().decode(errors="replace").split("\n") for path in distinct.values())
    return np.unique(np.concatenate([hash_sentences([]), *map(hash_sentences, texts)]))


def _files(name: str, corpus: Standing, addition: Addition) -> Iterator[RawFile]:
    raw = corpus.path / "raw"
    inodes = {entry.name: entry.inode() for entry in os.scandir(raw)} if raw.is_dir() else {}
    for split in ("valid", "test"):
        replaced = addition.pairs if name == addition.corpus and split in addition.splits else ()
        for pair in set(corpus.splits.get(split, ())).difference(replaced):
            for path in raw_files(corpus.path, split, pair):
                if path.name not in inodes:
                    raise DataError(
                        f"{path} is missing, so nothing can be filtered against it. Copy or "
                        "prepare the data again, or give --keep in_valid_or_test."
                    )
                yield RawFile(split, path, inodes[path.name])
