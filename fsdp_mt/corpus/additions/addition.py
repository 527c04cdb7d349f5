"""What a job adds to a data folder, and whether the folder has room for it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.corpus.folder import (
    CORPORA,
    SPLITS,
    Manifest,
    binarized_pairs,
    corpus_folders,
    dictionary_file,
    read_manifest,
)
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import DataError

_SHOWN = 8


class Addition(NamedTuple):
    corpus: str
    pairs: Sequence[Pair]
    splits: Collection[str]  # those that the user gave
    overwrite: bool


class Standing(NamedTuple):
    """A corpus that the folder has."""

    path: Path
    manifest: Manifest
    splits: Mapping[str, Sequence[Pair]]

    @property
    def dictionary(self) -> Path:
        return dictionary_file(self.path, self.manifest.pairs[0].source)


def standing_corpora(folder: Path) -> dict[str, Standing]:
    corpora = {}
    for name, (path, _) in corpus_folders(folder).items():
        manifest = read_manifest(path)
        splits = manifest.splits or {s: manifest.pairs for s in SPLITS if binarized_pairs(path, s)}
        corpora[name] = Standing(path, manifest, splits)
    return corpora


def validated_pairs(corpora: Mapping[str, Standing], addition: Addition) -> set[Pair]:
    """The directions that need no pairs held out. fairseq's loader sees only the first corpus."""
    first = next(iter(corpora))
    return {
        pair
        for name, corpus in corpora.items()
        if addition.corpus != first or name == first
        for pair in corpus.splits.get("valid", ())
        if name == addition.corpus or pair in corpus.manifest.served
    }


def check_room(
    folder: Path, corpora: Mapping[str, Standing], addition: Addition, held_out: Iterable[Pair] = ()
) -> None:
    """Refuse what would replace anything that the user hasn't agreed to lose."""
    if addition.corpus not in corpora:
        if (place := folder / CORPORA / addition.corpus).exists() and any(place.iterdir()):
            raise DataError(
                f"{place} is not a corpus of {folder}. Move it away, or choose another --corpus."
            )
        return
    corpus, has = corpora[addition.corpus], f"The corpus {addition.corpus} of {folder} has"
    for split in () if addition.overwrite else addition.splits:
        if taken := _taken(corpus, split, addition.pairs):
            raise DataError(
                f"{has} {split} data for {taken} already. Give --overwrite to replace just that, "
                "or choose another --corpus."
            )
    if taken := _taken(corpus, "valid", held_out):
        raise DataError(
            f"{has} valid data for {taken} that wasn't listed when this job began, and that the "
            "pairs which it held out would replace. If another job added it, run this one again."
        )


def _taken(corpus: Standing, split: str, pairs: Iterable[Pair]) -> str:
    present = {*corpus.splits.get(split, ()), *binarized_pairs(corpus.path, split)}
    taken = [str(pair) for pair in pairs if pair in present]
    more = f" and {len(taken) - _SHOWN:,} more" if len(taken) > _SHOWN else ""
    return ", ".join(taken[:_SHOWN]) + more
