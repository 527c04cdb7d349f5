"""Checks the binarized files that a translation task is going to train on."""

import collections
import functools
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from fairseq_plugins.config.modes import is_streamed
from fairseq_plugins.config.nodes import get_option
from fairseq_plugins.data.open_files import file_limit_problems
from fairseq_plugins.tasks.task_options import mapping_of, names_of, text_of
from fairseq_plugins.tasks.valid_on_train import VALID_ON_TRAIN
from fsdp_mt.corpus.folder import binarized_pairs, data_folders
from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt.corpus.pairs import Pair

logger = logging.getLogger(__name__)

MULTILINGUAL_TASKS = ("fsdp_translation", "translation_multi_simple_epoch")
_MOST_PROBLEMS = 10  # one wrong dictionary is a problem of every file


@dataclass(frozen=True)
class _Use:
    """Corpora that a run reads."""

    folders: Sequence[FolderCheck]
    split: str
    directions: Sequence[str]  # none means all
    has_parts: bool  # whether train1, train2 and so on go with train

    def corpora(self) -> Iterator[tuple[FolderCheck, str, Pair, Pair]]:
        """Each with its folder and split, the direction in its files' names, and the run's."""
        splits = re.compile(re.escape(self.split) + r"\d*" * self.has_parts)
        wanted = set(self.directions)
        for folder in self.folders:
            for split, named in sorted(folder.corpora):
                if not splits.fullmatch(split):
                    continue
                reverse = named.reversed()
                if not wanted or str(named) in wanted:
                    yield folder, split, named, named
                elif str(reverse) in wanted and (split, reverse) not in folder.corpora:
                    yield folder, split, named, reverse

    def count(self) -> int:
        """The corpora that are loaded together, at most. Two directions may read the same files."""
        found = (pair for each in self.folders for pair in binarized_pairs(each.folder, self.split))
        wanted = set(self.directions or map(str, found))
        counts: collections.Counter[FolderCheck] = collections.Counter()
        for folder, split, named, direction in self.corpora():
            reverse = direction.reversed()
            serves_both = named == direction and (split, reverse) not in folder.corpora
            counts[folder] += 1 + (serves_both and str(reverse) in wanted)
        return max(counts.values(), default=0)


def data_problems(cfg: DictConfig) -> list[str]:
    """A sentence on each. Tasks that may lay their files out otherwise are left alone."""
    name, data = get_option(cfg.task, "_name"), text_of(get_option(cfg.task, "data") or "")
    is_multilingual = name in MULTILINGUAL_TASKS
    if not (is_multilingual or name == "translation"):
        return []
    extra = mapping_of(cfg.task, "extra_data")
    extra_pairs = {k: v for k, v in mapping_of(cfg.task, "extra_lang_pairs").items() if k in extra}
    if absent := [each for one in (data, *map(extra.get, extra_pairs)) for each in _no_folder(one)]:
        # The stock bilingual task may name a remote folder, for iopath to open.
        return absent[:1] if is_multilingual or os.path.isdir(str(data)) else []

    check_of = functools.cache(FolderCheck)

    def corpora_in(paths: Sequence[Path]) -> list[FolderCheck]:
        checks = list(map(check_of, paths))
        if is_streamed(cfg):
            return [corpus for check in checks for corpus in check.named_corpora.values()]
        return checks

    folders, train = corpora_in(data_folders(data)), cfg.dataset.train_subset
    validated = corpora_in(data_folders(data)[:1])
    directions = directions_of(cfg.task)
    uses = [_Use(folders, train, directions, has_parts=True)]
    uses += [
        _Use([check_of(path) for path in data_folders(extra[kind])], train, names_of(pairs), True)
        for kind, pairs in extra_pairs.items()
    ]
    uses += [
        _Use(validated, split, directions, bool(cfg.dataset.combine_valid_subsets))
        for split in cfg.dataset.valid_subset.split(",")
        if split != VALID_ON_TRAIN
    ]
    # With the wrong vocabulary, a folder's files would seem damaged too.
    problems = list(_vocabulary_problems(cfg.task, folders[0], uses))
    problems = problems or list(dict.fromkeys(_file_problems(cfg.task, folders[0], uses)))
    if len(problems) > _MOST_PROBLEMS:
        rest = len(problems) - _MOST_PROBLEMS
        problems[_MOST_PROBLEMS:] = [f"The data has {rest} more. Run `fsdp-mt doctor --data DIR`."]
    if is_multilingual and not problems:
        problems += _absent_directions(uses, is_streamed(cfg))
        if not is_streamed(cfg):
            problems += [*_gaps(uses), *_file_limit_problems(cfg, uses)]
    return problems


def _file_limit_problems(cfg: DictConfig, uses: Sequence[_Use]) -> Iterator[str]:
    train, subsets = cfg.dataset.train_subset, cfg.dataset.valid_subset.split(",")
    corpora = sum(use.count() for use in uses)
    if any(len(use.folders) > 1 for use in uses):  # an epoch's are loaded before the last's close
        corpora += sum(use.count() for use in uses if use.split == train)
    # Each worker is up to two batches ahead, and an update's micro-batches are read together.
    workers = cfg.dataset.num_workers * (1 + len(subsets))
    yield from file_limit_problems(
        corpora, workers and 2 * workers + max(cfg.optimization.update_freq, default=1)
    )


def _no_folder(data: Any) -> Iterator[str]:
    folders = data_folders(data)
    if not folders:
        yield "No data folder is given. Add task.data=DIR, with a folder from `fsdp-mt prepare`."
    remedy = "Make it with `fsdp-mt prepare`."
    if len(folders) > 1:
        remedy = (
            f"A colon separates folders, so {data} names {len(folders)}. If the colon is part of "
            "a folder's name, rename the folder or link to it."
        )
    for folder in folders:
        if not folder.is_dir():
            yield f"The data folder {folder} does not exist. {remedy}"


def directions_of(task: Any) -> list[str]:
    languages = [get_option(task, name) for name in ("source_lang", "target_lang")]
    if all(languages):
        return ["-".join(languages)]
    return names_of(text_of(get_option(task, "lang_pairs")))


def _vocabulary_problems(task: Any, first: FolderCheck, uses: Sequence[_Use]) -> Iterator[str]:
    """At most one for each folder."""
    looked_up: dict[FolderCheck, set[tuple[str, Path]]] = collections.defaultdict(set)
    for use in uses:
        for folder, _, _, direction in use.corpora():
            looked_up[folder].update(_dictionaries(task, first, direction).items())
    for folder, dictionaries in looked_up.items():
        faults = (
            fault
            for language, used in sorted(dictionaries)
            for fault in folder.vocabulary_problems(
                language, _reference(folder, first, language, used)
            )
        )
        if fault := next(faults, None):
            if folder is first:  # the user has named the dictionary, and may know better
                logger.warning("%s The run reads its ids with the named dictionary.", fault.cause)
            else:
                yield " ".join(fault)


def _reference(folder: FolderCheck, first: FolderCheck, language: str, used: Path) -> Path:
    """Further folders must agree with the first, whichever dictionary the options name."""
    return (
        used
        if folder is first or not first.dictionary(language).is_file()
        else first.dictionary(language)
    )


def _file_problems(task: Any, first: FolderCheck, uses: Sequence[_Use]) -> Iterator[str]:
    more_symbols = len(names_of(get_option(task, "extra_symbols")))
    for use in uses:
        for folder, split, named, direction in use.corpora():
            dictionaries = _dictionaries(task, first, direction)
            faults = folder.corpus_problems(split, named, dictionaries.__getitem__, more_symbols)
            yield from map(" ".join, faults)


def _dictionaries(task: Any, first: FolderCheck, direction: Pair) -> dict[str, Path]:
    """By language. fairseq takes those of the first folder for all folders."""
    fixed = get_option(task, "fixed_dictionary")
    return {
        language: Path(get_option(task, option) or fixed or first.dictionary(language))
        for language, option in zip(direction, ("source_dict", "target_dict"), strict=True)
    }


def _absent_directions(uses: Sequence[_Use], is_stream: bool) -> Iterator[str]:
    """The stream validates what it can, since an added corpus need bring no test set."""

    def prepared(use: _Use) -> list[Pair]:
        return [pair for each in use.folders for pair in binarized_pairs(each.folder, use.split)]

    def present(use: _Use) -> set[str]:
        return {str(each) for pair in prepared(use) for each in (pair, pair.reversed())}

    for use in uses:
        # A lone language names monolingual data, whose files are named otherwise.
        wanted = {name for name in use.directions or map(str, prepared(uses[0])) if "-" in name}
        absent = sorted(wanted - present(use))
        if is_stream and use.split != uses[0].split and 0 < len(absent) < len(wanted):
            more = f" and {len(absent) - _MOST_PROBLEMS:,} more" * (len(absent) > _MOST_PROBLEMS)
            logger.warning(
                "There is no %s data for %s, so the run validates only its other directions.",
                *(use.split, ", ".join(absent[:_MOST_PROBLEMS]) + more),
            )
        elif absent:
            data = os.pathsep.join(str(each.folder) for each in use.folders)
            yield (
                f"{data} has no {use.split} data for {', '.join(absent)}. Prepare it, or leave "
                "those out of --lang-pairs."
            )


def _gaps(uses: Sequence[_Use]) -> Iterator[str]:
    """fairseq counts the folders that have a direction, and then reads as many from the start."""
    for use in uses:
        having: dict[Pair, set[FolderCheck]] = collections.defaultdict(set)
        for folder, _, _, direction in use.corpora():
            having[direction].add(folder)
        for earlier, later in itertools.pairwise(use.folders):
            lacked = [
                str(pair)
                for pair, folders in having.items()
                if later in folders and earlier not in folders | having.get(pair.reversed(), set())
            ]
            if lacked:
                yield (
                    f"{earlier.folder} has no {use.split} data for {', '.join(lacked)}, though "
                    f"{later.folder} has. Put the folders that have a direction first."
                )
