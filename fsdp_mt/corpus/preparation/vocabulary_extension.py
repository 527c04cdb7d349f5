"""Extends a trained model's vocabulary to the text of new languages. Every old id is kept."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.preparation.pair_batches import PairBatch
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
    for split in splits:
        sides = [side for side, code in enumerate(split.pair) if code in languages]
        if split.name == "train" and sides:
            survey = functools.partial(_survey, model, sides)
            with progress.status(f"looking for new characters in {split.pair}"):
                for found, used in workers.map(survey, split.parts(split.chosen)):
                    characters |= found
                    numbers |= used

    subwords = Subwords(base.subword_model)
    pieces, byte_values = subwords.pieces(), subwords.byte_values()
    unspelt = sorted(characters - set(pieces) - {"\r", "\n"})
    wanted = [*filter(None, (pieces[n] for n in sorted(numbers - set(byte_values)))), *unspelt]
    known = set(base.symbols)
    return subwords.with_pieces(unspelt), [piece for piece in wanted if piece not in known]


_load = functools.lru_cache(1)(Subwords.load)  # no two runs have the same scratch folder


def _survey(
    model: Path, sides: Sequence[int], part: tuple[PairBatch, np.ndarray]
) -> tuple[set[str], set[int]]:
    """The characters of a batch's text, and the numbers of its pieces."""
    batch, chosen = part
    texts, subwords = batch.read(chosen), _load(model)
    lines = [line for side in sides for line in texts[side]]
    return subwords.characters(lines), set().union(*subwords.encode_as_numbers(lines))
