"""The raw text of a validation or test set, in every direction that it can serve."""

import itertools
from pathlib import Path

from fsdp_mt.corpus.folder import raw_files
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import DataError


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
