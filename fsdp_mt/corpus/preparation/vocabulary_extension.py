"""Extends a trained model's vocabulary to the text of new languages. Every old id is kept."""

import collections
import functools
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fsdp_mt.corpus import progress
from fsdp_mt.corpus.columns.text_batches import Part, united
from fsdp_mt.corpus.preparation.prepare_options import SubwordOptions, TrainedVocabulary
from fsdp_mt.corpus.preparation.splits import Split
from fsdp_mt.corpus.preparation.subword_sample import balanced_sample
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.resizing.piece_learning import learn_pieces
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError

_Sides = Sequence[int]  # that one subword model splits: 0 for the sources, 1 for the targets


class Extension:
    """Where sources and targets have a subword model each, each learns from its own side."""

    def __init__(
        self,
        base: TrainedVocabulary,
        languages: Collection[str],
        splits: Sequence[Split],
        scratch: Path,
        workers: WorkerPool,
    ) -> None:
        self._base, self._languages, self._splits = base, languages, splits
        self._scratch, self._workers = scratch, workers
        self._old = Subwords(base.subword_model, base.target_subword_model)
        self._train = [split for split in splits if split.name == "train"]
        if self._old.target_model:  # a direction and its reverse may share a split
            self._train += [split.reversed() for split in self._train if split.directions[1:]]

    def extend(self, options: SubwordOptions) -> tuple[Subwords, list[str]]:
        """The subwords with a piece for each character of the new languages, and the new symbols.

        Those also have the pieces that the languages use, and that the model's dictionary left out.
        """
        groups = [[0], [1]] if self._old.target_model else [[0, 1]]
        learners = sum(bool(self._parts(sides)) for sides in groups)
        count = options.new_pieces and max(1, options.new_pieces // max(1, learners))
        models, wanted = [], []
        for old, sides in zip(self._old.sides, groups, strict=True):
            subwords, pieces = self._extend(old, sides, count, options)
            models.append(subwords.model)
            wanted += pieces
        known = set(self._base.symbols)
        return Subwords(*models), [piece for piece in dict.fromkeys(wanted) if piece not in known]

    def _extend(
        self, old: Subwords, sides: _Sides, count: int | None, options: SubwordOptions
    ) -> tuple[Subwords, list[str]]:
        characters, used = self._survey(old, sides)
        new = sorted(characters - set(old.pieces()) - {"\r", "\n"})
        subwords = old.with_pieces(new)
        if count and characters:
            if count < len(new):
                raise OptionError(
                    f"--new-pieces {options.new_pieces} has no room for the {len(new):,} new "
                    "characters, each of which needs a piece. Give more."
                )

            def sample(is_new: bool) -> list[str]:
                def takes(language: str, side: int) -> bool:
                    return side in sides and (language in self._languages) == is_new

                return balanced_sample(self._train, options.temperature, options.sentences, takes)

            with progress.status("learning new pieces"):
                room = count - len(new)
                learnt = learn_pieces(subwords, sample(True), room, set(new), sample(False))
            subwords, new = subwords.with_pieces(learnt), [*new, *learnt]
            _, used = self._survey(subwords, sides)
        pieces = old.pieces()
        numbers = sorted(n for n in used - set(old.byte_values()) if n < len(pieces))
        return subwords, [*filter(None, (pieces[n] for n in numbers)), *new]

    def _parts(self, sides: _Sides) -> list[Part]:
        """The new languages' training text."""
        found = [
            (split, side)
            for split in self._train
            for side in sides
            if split.pair[side] in self._languages
        ]
        return list(united(part for split, side in found for part in split.parts(side)))

    def _survey(self, subwords: Subwords, sides: _Sides) -> tuple[set[str], set[int]]:
        """That text's characters, and the numbers of its pieces."""
        model = self._scratch / f"{sides[0]}-{len(subwords.model)}.model"
        model.write_bytes(subwords.model)
        characters: set[str] = set()
        numbers: set[int] = set()
        with progress.status("looking for new characters"):
            survey = functools.partial(_survey_part, model)
            for found, used in self._workers.map(survey, iter(self._parts(sides))):
                characters |= found
                numbers |= used
        return characters, numbers

    def describe_changes(self, subwords: Subwords) -> dict[str, Any]:
        """How the old languages' text is split now. It is measured on text that wasn't learnt."""
        counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        models = ((self._old, subwords), (self._old.target, subwords.target))
        for split in (each for each in self._splits if each.name != "train"):
            for side, (code, (old, new)) in enumerate(zip(split.pair, models, strict=True)):
                for part in () if code in self._languages else split.parts(side):
                    lines = part.read()
                    changed = sum(map(operator.ne, old.encode(lines), new.encode(lines)))
                    counts[code].update(sentences=len(lines), changed=changed)
        risky: set[str] = set()
        for old, new in zip(self._old.sides, subwords.sides, strict=True):
            known = set(old.pieces())
            risky |= {x for x in new.pieces() if x and x not in known and known.issuperset(x)}
        return {
            "languages": {code: dict(each) for code, each in counts.items()},
            "pieces_of_known_characters": len(risky),
        }


_load = functools.lru_cache(1)(Subwords.load)  # no two models have the same path


def _survey_part(model: Path, part: Part) -> tuple[set[str], set[int]]:
    lines, subwords = part.read(), _load(model)
    return subwords.characters(lines), set().union(*subwords.encode_as_numbers(lines))
