"""The raw text of a validation or test set, in every direction that it can serve."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.corpus.folder import prepared_pairs, raw_files, read_manifest
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import DataError


class EvalSet(NamedTuple):
    """The text of one direction."""

    sources: list[str]
    references: list[list[str]]  # each has a line for each source
    in_mean: bool = True

    @classmethod
    def of(cls, rows: Iterable[tuple[str, str]], in_mean: bool = True) -> "EvalSet":
        # Hundreds of directions of a multi-way set then hold each sentence once.
        sources, references = (
            [sys.intern(line) for line in side] for side in zip(*rows, strict=True)
        )
        return cls(sources, [references], in_mean)


def folder_sets(data: Path, split: str, zero_shot: bool = False) -> dict[Pair, EvalSet]:
    """The directions that the data was prepared for, which make the mean, and perhaps the rest."""
    texts = evaluation_texts(data, split)
    prepared = [pair for pair in prepared_pairs(data) if pair in texts]  # an added one may lack it
    others = sorted(set(texts) - set(prepared)) if zero_shot else []
    return {
        pair: EvalSet.of(zip(*read_sides(texts[pair]), strict=True), pair not in others)
        for pair in prepared + others
    }


def evaluation_texts(data: Path, split: str) -> dict[Pair, ParallelText]:
    """Those of every direction that can be scored. Those prepared for the split must be there."""
    pairs, texts = read_manifest(data).pairs_of(split), find_references(data, split)
    if not (pairs and set(pairs) <= set(texts)):
        other, missing = ("test", "valid") if split == "valid" else ("valid", "test")
        raise DataError(
            f"{data} has no references for the split {split!r}. Use --split {other}, or prepare "
            f"the data with --{missing}."
        )
    return texts


def find_references(folder: Path, split: str) -> dict[Pair, ParallelText]:
    """The directions that were prepared, their reverses, and those that a third language joins.

    en-de and en-fr give de-fr if their English is the same, line for line.
    """
    found: dict[Pair, ParallelText] = {}
    for path in sorted((folder / "raw").glob(f"{split}.*-*.*")):
        source, _, target = path.name[len(split) + 1 :].partition(".")[0].partition("-")
        files = raw_files(folder, split, Pair(source, target))
        if all(file.is_file() for file in files):
            found[Pair(source, target)] = ParallelText(files)
    for pair, text in list(found.items()):
        found.setdefault(pair.reversed(), text.reversed())

    translations: dict[tuple[str, bytes], dict[str, Path]] = {}  # of each source text
    for pair, text in found.items():
        key = (pair.source, text.files[0].read_bytes())
        translations.setdefault(key, {})[pair.target] = text.files[1]
    for paths in translations.values():
        for source, target in itertools.permutations(paths, 2):
            found.setdefault(Pair(source, target), ParallelText((paths[source], paths[target])))
    return found


def read_sides(text: ParallelText) -> tuple[list[str], list[str]]:
    """The sources and the references."""
    rows = list(text)
    if not rows:
        raise DataError(f"{text.files[0]} is empty, so nothing can be scored. Prepare it again.")
    return [source for source, _ in rows], [reference for _, reference in rows]
