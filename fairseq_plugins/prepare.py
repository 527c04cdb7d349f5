"""Turns parallel text into a data folder: subwords, dictionaries and fairseq's binary files."""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from fairseq.data import Dictionary, indexed_dataset
from tqdm import tqdm

from fsdp_mt.corpus import folder
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.splits import Split, gather_splits
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import DataError

_LINES_AT_ONCE = 10_000


@dataclass(frozen=True)
class Summary:
    pieces: int
    splits: list[Split]


def prepare(
    pairs: Sequence[Pair],
    paths: dict[str, Sequence[Path]],
    out: Path,
    vocab_size: int,
    subword_model: Path | None = None,
) -> Summary:
    """Write the data folder `out`, whole or not at all. `paths` has the corpora of each split."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} exists already. Remove it, or choose another --out.")
    given = Subwords.load(subword_model) if subword_model else None
    splits = gather_splits(pairs, paths)
    subwords = given or Subwords.train(_training_text(splits), vocab_size)

    dictionary = Dictionary()
    for piece in subwords.pieces():
        dictionary.add_symbol(piece)
    with _folder_in_progress(out) as draft:
        (draft / folder.SUBWORD_MODEL).write_bytes(subwords.model)
        for language in {language for pair in pairs for language in pair}:
            dictionary.save(str(draft / f"dict.{language}.txt"))
        total = sum(split.size for split in splits)
        with tqdm(total=total, desc="binarizing", unit=" pairs", leave=False, disable=None) as bar:
            for split in splits:
                _write_split(draft, split, subwords, dictionary, bar)
        manifest = {"format_version": folder.FORMAT_VERSION, "pairs": [str(p) for p in pairs]}
        (draft / folder.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return Summary(len(dictionary), splits)


def _training_text(splits: list[Split]) -> Iterator[str]:
    """The training sentences, and those of a file that serves several directions only once."""
    seen: set[tuple[Path, ...]] = set()
    for split in splits:
        for side in (0, 1):
            files = tuple(corpus.files[side] for corpus in split.corpora)
            if split.name == "train" and files not in seen:
                seen.add(files)
                yield from (pair[side] for pair in split)


def _write_split(
    out: Path, split: Split, subwords: Subwords, dictionary: Dictionary, bar: tqdm
) -> None:
    prefixes = [str(out / f"{split.name}.{split.pair}.{language}") for language in split.pair]
    builders = [
        indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
        for prefix in prefixes
    ]
    for batch in _batches(split):
        for builder, lines in zip(builders, zip(*batch, strict=True), strict=True):
            for pieces in subwords.encode(lines):
                builder.add_item(torch.tensor([*map(dictionary.index, pieces), dictionary.eos()]))
        bar.update(len(batch))
    for builder, prefix in zip(builders, prefixes, strict=True):
        builder.finalize(f"{prefix}.idx")

    if split.name != "train":
        for side, path in enumerate(folder.raw_files(out, split.name, split.pair)):
            path.parent.mkdir(exist_ok=True)
            with path.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{pair[side]}\n" for pair in split)


def _batches(pairs: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    remaining = iter(pairs)
    while batch := list(itertools.islice(remaining, _LINES_AT_ONCE)):
        yield batch


@contextlib.contextmanager
def _folder_in_progress(out: Path) -> Iterator[Path]:
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        draft = scratch / out.name  # mkdtemp's own folder is private to the user
        draft.mkdir()
        yield draft
        draft.replace(out)
    finally:
        shutil.rmtree(scratch)
