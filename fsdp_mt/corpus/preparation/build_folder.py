"""Turns corpora into a data folder: subwords, dictionaries and fairseq's binary files."""

import collections
import contextlib
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_mt.corpus import folder, progress
from fsdp_mt.corpus.binary import Binarized, Binarizer, DatasetWriter, dictionary_text
from fsdp_mt.corpus.draft import check_free, drafted
from fsdp_mt.corpus.languages import new_languages
from fsdp_mt.corpus.preparation import report
from fsdp_mt.corpus.preparation.alphabet import choose_alphabet
from fsdp_mt.corpus.preparation.pair_batches import PairBatch
from fsdp_mt.corpus.preparation.prepare_options import FilterOptions, SubwordOptions
from fsdp_mt.corpus.preparation.splits import Split, gather_splits
from fsdp_mt.corpus.preparation.subword_sample import balanced_sample
from fsdp_mt.corpus.preparation.vocabulary_extension import extend_vocabulary
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.subwords import Subwords, TooFewPiecesError

logger = logging.getLogger(__name__)


class _Side(NamedTuple):
    """One language of a batch."""

    encoded: Binarized
    lost: dict[str, int]


def prepare(
    reading: ReadOptions,
    paths: Mapping[str, Sequence[str]],
    out: Path,
    vocabulary: SubwordOptions,
    filters: FilterOptions,
    *,
    overwrite: bool = False,
    worker_count: int | None = None,
) -> report.Report:
    """Write the data folder `out`, whole or not at all. `paths` has the corpora of each split."""
    check_free(out, overwrite)
    given = Subwords.load(vocabulary.model) if vocabulary.model else None
    base, codes = vocabulary.base, (code for pair in reading.pairs for code in pair)
    languages = new_languages(codes, base.languages) if base else []
    found = {name: find_corpora(where, reading) for name, where in paths.items() if where}
    with (
        drafted(out, overwrite) as (draft, scratch),
        contextlib.closing(WorkerPool(worker_count)) as workers,
    ):
        splits = gather_splits(found, filters, scratch, workers)
        summary = {"filters": report.describe_filters(filters)}
        if base:
            subwords, added = extend_vocabulary(base, languages, splits, scratch, workers)
            summary["added"] = {"languages": languages, "pieces": added}
        else:
            subwords = given or _train_subwords(splits, vocabulary, workers)
        (draft / folder.SUBWORD_MODEL).write_bytes(subwords.model)
        symbols = scratch / "symbols.json"
        symbols.write_text(json.dumps([*base.symbols, *added] if base else None))
        summary |= _write(splits, draft, symbols, workers)
        manifest = {"format_version": folder.FORMAT_VERSION, "pairs": list(map(str, reading.pairs))}
        for name, content in ((folder.REPORT, summary), (folder.MANIFEST, manifest)):
            (draft / name).write_text(json.dumps(content, indent=2) + "\n")
    return summary


def _train_subwords(
    splits: Sequence[Split], vocabulary: SubwordOptions, workers: WorkerPool
) -> Subwords:
    """A small vocabulary does without the rare characters, and last of all without the digits."""
    train = [split for split in splits if split.name == "train"]
    digits, others = choose_alphabet(train, workers)
    sample = balanced_sample(train, vocabulary.temperature, vocabulary.sentences)
    errors = []
    with progress.status(f"training subwords on {len(sample):,} sentences"):
        for characters in dict.fromkeys([digits + others, digits, ""]):
            try:
                subwords = Subwords.train(sample, vocabulary.size, characters)
                break
            except TooFewPiecesError as error:
                errors.append(error)
        else:
            raise errors[0]
    if errors:
        train[0].warnings.append(
            f"--vocab-size {vocabulary.size} has no room for the rarest characters, so they are "
            f"spelt in bytes. Give at least {errors[0].needed}."
        )
        logger.warning("WARNING: %s", train[0].warnings[-1])
    return subwords


def _write(splits: Sequence[Split], out: Path, symbols: Path, workers: WorkerPool) -> report.Report:
    binarizer = _binarizer(out, symbols)
    unknown: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    lost: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    entries: dict[str, report.Report] = collections.defaultdict(dict)
    for split in splits:
        prefixes = {code: out / f"{split.name}.{split.pair}.{code}" for code in split.pair}
        writers = {
            code: DatasetWriter(prefix, binarizer.dtype) for code, prefix in prefixes.items()
        }
        parts, size = split.parts(split.chosen), split.count(split.takes)
        with progress.counter(f"binarizing {split.name} {split.pair}", size) as bar:
            for sides in workers.map(functools.partial(_encode, out, symbols), parts):
                for language, side in dict(zip(split.pair, sides, strict=True)).items():
                    writers[language].add(side.encoded)
                    unknown[language].update(side.encoded.unknown)
                    lost[language].update(side.lost)
                bar.update(len(sides[0].encoded.sizes))
        tokens = {language: writer.finish() for language, writer in writers.items()}
        for pair in split.directions:
            entries[split.name][str(pair)] = report.describe_split(split, tokens)
        if split.name != "train":
            _write_raw(split, out)

    dictionary = dictionary_text(binarizer.symbols).encode()
    for language in unknown:
        (out / f"dict.{language}.txt").write_bytes(dictionary)
    return {
        "splits": dict(entries),
        "vocabulary": len(binarizer.symbols),
        "byte_fallback": binarizer.has_bytes,
        "unknown_characters": {code: report.describe_unknown(c) for code, c in unknown.items()},
        "lost_characters": {code: report.describe_lost(c) for code, c in lost.items() if c},
        "warnings": [warning for split in splits for warning in split.warnings],
    }


def _write_raw(split: Split, out: Path) -> None:
    for batch, chosen in split.parts(split.chosen):
        lines = dict(zip(split.pair, batch.read(chosen), strict=True))
        for pair in split.directions:
            paths = dict(zip(pair, folder.raw_files(out, split.name, pair), strict=True))
            for language, path in paths.items():
                path.parent.mkdir(exist_ok=True)
                with path.open("a", encoding="utf-8", newline="\n") as file:
                    file.writelines(f"{line}\n" for line in lines[language])


@functools.lru_cache(1)
def _subwords(draft: Path) -> Subwords:
    """Each process loads the model once. No two runs have the same draft."""
    return Subwords.load(draft / folder.SUBWORD_MODEL)


@functools.lru_cache(1)
def _binarizer(draft: Path, symbols: Path) -> Binarizer:
    return Binarizer(_subwords(draft), json.loads(symbols.read_text()))


def _encode(draft: Path, symbols: Path, part: tuple[PairBatch, np.ndarray]) -> list[_Side]:
    batch, chosen = part
    binarizer, subwords = _binarizer(draft, symbols), _subwords(draft)
    return [
        _Side(binarizer.encode(lines), subwords.lost_characters(lines))
        for lines in batch.read(chosen)
    ]
