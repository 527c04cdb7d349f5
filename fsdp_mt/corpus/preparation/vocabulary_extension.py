"""Extends a trained model's vocabulary to the text of new languages. Every old id is kept."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.columns.text_batches import Part, united
from fsdp_mt.corpus.preparation.prepare_options import TrainedVocabulary
from fsdp_mt.corpus.preparation.splits import Split
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.subwords import Subwords


def extend_vocabulary(
    base: TrainedVocabulary,
    languages: Collection[str],
    splits: Sequence[Split],
    scratch: Path,
    workers: WorkerPool,
) -> tuple[Subwords, list[str]]:
    """The subword model with each character that these languages train on, and the new symbols.

    Those also have the pieces that the languages use, and that the model's dictionary left out.
    """
    model = scratch / "base.model"
    model.write_bytes(base.subword_model)
    characters: set[str] = set()
    numbers: set[int] = set()
    parts = united(
        part
        for split in splits
        for side, code in enumerate(split.pair)
        if split.name == "train" and code in languages
        for part in split.parts(side)
    )
    with progress.status("looking for new characters"):
        for found, used in workers.map(functools.partial(_survey, model), parts):
            characters |= found
            numbers |= used

    subwords = Subwords(base.subword_model)
    pieces, byte_values = subwords.pieces(), subwords.byte_values()
    unspelt = sorted(characters - set(pieces) - {"\r", "\n"})
    wanted = [*filter(None, (pieces[n] for n in sorted(numbers - set(byte_values)))), *unspelt]
    known = set(base.symbols)
    return subwords.with_pieces(unspelt), [piece for piece in wanted if piece not in known]


_load = functools.lru_cache(1)(Subwords.load)  # no two runs have the same scratch folder


def _survey(model: Path, part: Part) -> tuple[set[str], set[int]]:
    """The characters of some sentences, and the numbers of their pieces."""
    lines, subwords = part.read(), _load(model)
    return subwords.characters(lines), set().union(*subwords.encode_as_numbers(lines))
