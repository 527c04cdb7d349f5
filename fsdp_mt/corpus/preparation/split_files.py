"""Writes the files of splits. A sentence is encoded once, however many directions have it."""

import collections
import functools
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus import folder, progress
from fsdp_mt.corpus.binary import Binarized, Binarizer, DatasetWriter
from fsdp_mt.corpus.columns.text_batches import Part, TextBatch, united
from fsdp_mt.corpus.preparation import report
from fsdp_mt.corpus.preparation.hard_links import IdenticalFiles, link_or_copy
from fsdp_mt.corpus.preparation.splits import Split
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.subwords import Subwords

_SYMBOLS = "symbols.json"


class _Encoded(NamedTuple):
    """Some sentences of a batch."""

    places: np.ndarray
    text: Binarized
    lost: dict[int, str]  # by sentence, the characters that normalization loses

    def only(self, places: np.ndarray) -> "_Encoded":
        if len(places) == len(self.places):
            return self
        rows = self.places.searchsorted(places)
        chosen = np.zeros(len(self.places), bool)
        chosen[rows] = True
        tokens, sizes = self.text.tokens[chosen.repeat(self.text.sizes)], self.text.sizes[rows]
        text = Binarized(tokens, sizes, _renumbered(self.text.unknown, chosen))
        return _Encoded(places, text, _renumbered(self.lost, chosen))


class SplitFiles:
    """Encodes the splits at once. They may lose pairs before they are written, but gain none.

    Args:
        symbols: those of the dictionary, if it is not to have just the pieces.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        subwords: Subwords,
        symbols: Sequence[str] | None,
        scratch: Path,
        workers: WorkerPool,
    ) -> None:
        subwords.save(scratch / folder.SUBWORD_MODEL)
        (scratch / _SYMBOLS).write_text(json.dumps(symbols))
        self.binarizer = _tools(scratch, 0)[1]
        self._splits = list(_one_way(splits)) if subwords.target_model else splits
        self._models = (0, len(subwords.sides) - 1)  # the number of each side's
        with progress.counter("encoding") as bar:
            for model in range(len(subwords.sides)):
                sides = [side for side in (0, 1) if self._models[side] == model]
                parts = united(p for s in self._splits for side in sides for p in s.parts(side))
                for size in workers.map(functools.partial(_encode, scratch, model), parts):
                    bar.update(size)

    def write(self, out: Path) -> report.Report:
        unknown: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        lost: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        entries: dict[str, report.Report] = collections.defaultdict(dict)
        files = IdenticalFiles()
        total = sum(2 * split.count(split.takes) for split in self._splits)
        with progress.counter("writing", total) as bar:
            for split in self._splits:
                tokens = {}
                for language, side in dict(zip(split.pair, (0, 1), strict=True)).items():
                    prefix = out / f"{split.name}.{split.pair}.{language}"
                    writer = DatasetWriter(prefix, self.binarizer.dtype)
                    for part in split.parts(side):
                        encoded = _load(part, self._models[side])
                        writer.add(encoded.text)
                        unknown[language].update("".join(encoded.text.unknown.values()))
                        lost[language].update(sorted("".join(encoded.lost.values())))
                        bar.update(len(encoded.places))
                    tokens[language] = writer.finish()
                    files.add(Path(f"{prefix}.bin"))
                    files.add(Path(f"{prefix}.idx"))
                    if split.name != "train":
                        _write_raw(split, side, out, files)
                for pair in split.directions:
                    entries[split.name][str(pair)] = report.describe_split(split, tokens)
        return {
            "splits": dict(entries),
            "vocabulary": len(self.binarizer.symbols),
            "byte_fallback": self.binarizer.has_bytes,
            "unknown_characters": {code: report.describe_unknown(c) for code, c in unknown.items()},
            "lost_characters": {code: report.describe_lost(c) for code, c in lost.items() if c},
            "warnings": [warning for split in self._splits for warning in split.warnings],
        }


def _one_way(splits: Sequence[Split]) -> Iterator[Split]:
    """A text is split in one way as a source, and in another as a target."""
    for split in splits:
        yield replace(split, directions=split.directions[:1])
        if split.directions[1:]:
            yield replace(split.reversed(), warnings=[])


def _write_raw(split: Split, side: int, out: Path, files: IdenticalFiles) -> None:
    own, *reverse = (folder.raw_files(out, split.name, pair) for pair in split.directions)
    own[side].parent.mkdir(exist_ok=True)
    with own[side].open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for part in split.parts(side) for line in part.read())
    files.add(own[side])
    for paths in reverse:
        link_or_copy(own[side], paths[1 - side])


@functools.lru_cache(1)
def _tools(scratch: Path, model: int) -> tuple[Subwords, Binarizer]:
    """Each process loads the model once. No two runs have the same scratch folder."""
    subwords = Subwords.load_both(scratch / folder.SUBWORD_MODEL).sides[model]
    return subwords, Binarizer(subwords, json.loads((scratch / _SYMBOLS).read_text()))


def _encode(scratch: Path, model: int, part: Part) -> int:
    (subwords, binarizer), lines = _tools(scratch, model), part.read()
    encoded = _Encoded(part.places, binarizer.encode(lines), subwords.lost_characters(lines))
    _encoded_file(part.batch, model).write_bytes(pickle.dumps(encoded))
    return len(lines)


def _load(part: Part, model: int) -> _Encoded:
    return pickle.loads(_encoded_file(part.batch, model).read_bytes()).only(part.places)


def _encoded_file(batch: TextBatch, model: int) -> Path:
    return batch.path.with_suffix(f".encoded{model}")


def _renumbered(texts: Mapping[int, str], chosen: np.ndarray) -> dict[int, str]:
    """Those of the chosen sentences, by their new numbers."""
    rows = np.fromiter(texts, int, len(texts))
    rows = rows[chosen[rows]]
    numbers = chosen.cumsum()[rows] - 1
    return dict(zip(numbers.tolist(), map(texts.__getitem__, rows.tolist()), strict=True))
