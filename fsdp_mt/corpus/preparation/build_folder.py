"""Turns corpora into a data folder: subwords, dictionaries and fairseq's binary files."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsdp_mt.corpus import folder, progress
from fsdp_mt.corpus.binary import dictionary_text
from fsdp_mt.corpus.draft import check_free, drafted
from fsdp_mt.corpus.languages import new_languages
from fsdp_mt.corpus.preparation import report
from fsdp_mt.corpus.preparation.alphabet import choose_alphabet
from fsdp_mt.corpus.preparation.hard_links import link_or_copy
from fsdp_mt.corpus.preparation.prepare_options import FilterOptions, SubwordOptions
from fsdp_mt.corpus.preparation.split_files import SplitFiles
from fsdp_mt.corpus.preparation.splits import Split, gather_splits
from fsdp_mt.corpus.preparation.subword_sample import balanced_sample
from fsdp_mt.corpus.preparation.vocabulary_extension import Extension
from fsdp_mt.corpus.preparation.worker_pool import WorkerPool
from fsdp_mt.corpus.readers.read_options import ReadOptions
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.corpus.subwords import Subwords, TooFewPiecesError
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)


def prepare(
    reading: ReadOptions,
    paths: Mapping[str, Sequence[str]],
    out: Path,
    vocabulary: SubwordOptions,
    filters: FilterOptions,
    *,
    corpus: str = folder.MAIN_CORPUS,
    overwrite: bool = False,
    worker_count: int | None = None,
) -> report.Report:
    """Write the data folder `out`, whole or not at all. `paths` has the corpora of each split."""
    check_free(out, overwrite)
    given = Subwords.load(vocabulary.model) if vocabulary.model else None
    base, codes = vocabulary.base, (code for pair in reading.pairs for code in pair)
    languages = new_languages(codes, base.languages) if base else []
    if vocabulary.new_pieces and not languages:
        raise OptionError(
            "--new-pieces learns from the languages that the model lacks, and it has all of "
            "--pairs. Drop the option."
        )
    found = {name: find_corpora(where, reading) for name, where in paths.items() if where}
    with (
        drafted(out, overwrite) as (draft, scratch),
        contextlib.closing(WorkerPool(worker_count)) as workers,
    ):
        splits = gather_splits(found, filters, scratch, workers)
        summary = {"filters": report.describe_filters(filters)}
        if base:
            extension = Extension(base, languages, splits, scratch, workers)
            subwords, added = extension.extend(vocabulary)
            summary["added"] = {"languages": languages, "pieces": added}
            if added:
                summary["resegmented"] = extension.describe_changes(subwords)
        else:
            subwords = given or _train_subwords(splits, vocabulary, workers)
        subwords.save(draft / folder.SUBWORD_MODEL)
        symbols = [*base.symbols, *added] if base else None
        files = SplitFiles(splits, subwords, symbols, scratch, workers)
        summary |= files.write(draft)
        first, *others = {folder.dictionary_file(draft, c) for pair in reading.pairs for c in pair}
        first.write_bytes(dictionary_text(files.binarizer.symbols).encode())
        for path in others:
            link_or_copy(first, path)
        report.write_report(draft, summary)
        name = None if corpus == folder.MAIN_CORPUS else corpus
        manifest = folder.Manifest(
            reading.pairs, name, has_target_model=bool(subwords.target_model)
        )
        (draft / folder.MANIFEST).write_text(manifest.text())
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
