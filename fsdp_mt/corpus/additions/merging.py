"""Completes an addition's files with those that join it to the folder as that now stands."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fsdp_mt.corpus.additions.addition import Addition, Standing
from fsdp_mt.corpus.folder import (
    CORPORA,
    MANIFEST,
    REPORT,
    SPLITS,
    SUBWORD_MODEL,
    TARGET_SUBWORD_MODEL,
    Manifest,
    dictionary_file,
)
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.corpus.preparation.hard_links import link_or_copy
from fsdp_mt.corpus.preparation.report import Report, write_report
from fsdp_mt.errors import DataError


def place_of(corpus: str, corpora: Mapping[str, Standing]) -> Path:
    """Within the data folder."""
    return Path() if corpus == next(iter(corpora)) else Path(CORPORA, corpus)


def merge(new: Path, corpora: Mapping[str, Standing], addition: Addition, summary: Report) -> None:
    """`new` is laid out as the data folder is, and has the files that `summary` describes."""
    (first_name, first), *_ = corpora.items()
    place = place_of(addition.corpus, corpora)
    has_two = first.manifest.has_target_model
    own = corpora.get(addition.corpus) or Standing(
        first.path / place, Manifest([], addition.corpus, has_target_model=has_two), {}
    )
    added = {split: parse_pairs(",".join(entries)) for split, entries in summary["splits"].items()}
    for split, pairs in added.items():
        _part_from_reverses(new / place, own, split, pairs)

    models = [SUBWORD_MODEL, *[TARGET_SUBWORD_MODEL] * has_two]
    shared = {place / name: first.path / name for name in models}
    for language in {language for pair in addition.pairs for language in pair}:
        shared |= {dictionary_file(each, language): first.dictionary for each in (Path(), place)}
    for name, source in shared.items():
        if not (first.path / name).exists():
            link_or_copy(source, new / name)

    write_report(new / place, _merged_report(own.path / REPORT, summary))
    splits = {split: _joined(own.splits.get(split, ()), added.get(split, ())) for split in SPLITS}
    manifest = replace(
        own.manifest,
        pairs=_joined(own.manifest.pairs, addition.pairs),
        splits={split: pairs for split, pairs in splits.items() if pairs},
    )
    (new / place / MANIFEST).write_text(manifest.text())
    if addition.corpus not in corpora:
        others = sorted([*first.manifest.corpora, addition.corpus])
        top = replace(first.manifest, corpus=first_name, corpora=others)
        (new / MANIFEST).write_text(top.text())


def _joined(old: Sequence[Pair], new: Sequence[Pair]) -> list[Pair]:
    return list(dict.fromkeys([*old, *new]))


def _part_from_reverses(new: Path, old: Standing, split: str, pairs: Sequence[Pair]) -> None:
    """A direction without files reads those of its reverse, which must not change its text."""

    def has_files(folder: Path, pair: Pair) -> bool:
        return (folder / f"{split}.{pair}.{pair.source}.idx").exists()

    def link(folder: Path, pair: Pair) -> None:
        for end in {f"{language}.{suffix}" for language in pair for suffix in ("bin", "idx")}:
            link_or_copy(folder / f"{split}.{pair.reversed()}.{end}", new / f"{split}.{pair}.{end}")

    staying = set(old.splits.get(split, ())).difference(pairs)
    for pair in pairs:
        if not has_files(new, pair) and has_files(old.path, pair):
            link(new, pair)
        elif pair.reversed() in staying and not has_files(old.path, pair.reversed()):
            link(old.path, pair.reversed())


def _merged_report(path: Path, summary: Report) -> Report:
    """The entries of all directions, and apart from them what each later job reported."""
    if not path.exists():
        return summary
    try:
        report = json.loads(path.read_bytes())
        for split, entries in summary["splits"].items():
            report["splits"].setdefault(split, {}).update(entries)
        names = {split: list(entries) for split, entries in summary["splits"].items()}
        report.setdefault("additions", []).append(summary | {"splits": names})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged. Restore it or remove it.") from error
    return report
