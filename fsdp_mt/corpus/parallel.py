"""Finds the two files of a parallel corpus, and reads them together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import OPENERS, read_lines
from fsdp_mt.errors import DataError


@dataclass(frozen=True)
class ParallelText:
    files: tuple[Path, Path]  # source, target

    def __iter__(self) -> Iterator[tuple[str, str]]:
        source, target = self.files
        try:
            yield from zip(read_lines(source), read_lines(target), strict=True)
        except ValueError:
            counts = [sum(1 for _ in read_lines(path)) for path in self.files]
            raise DataError(
                f"{target} has {counts[1]:,} lines but {source} has {counts[0]:,}. "
                "Parallel files need one line per pair."
            ) from None


def find_corpora(paths: Sequence[Path], pairs: Sequence[Pair]) -> dict[Pair, list[ParallelText]]:
    """The corpora of each direction. Every path must serve some direction, and the reverse."""
    found: dict[Pair, list[ParallelText]] = {pair: [] for pair in pairs}
    languages = {language for pair in pairs for language in pair}
    for prefix in dict.fromkeys(_prefix(path, languages) for path in paths):
        matches = {pair: corpus for pair in pairs if (corpus := _find(prefix, pair))}
        if not matches:
            raise _not_found([prefix], pairs[0])
        for pair, corpus in matches.items():
            found[pair].append(corpus)
    for pair, corpora in found.items():
        if not corpora:
            raise _not_found(paths, pair)
    return found


def _prefix(path: Path, languages: set[str]) -> Path:
    """Naming a corpus's file, like train.en.gz, is as good as naming its prefix."""
    bare = path.with_suffix("") if path.suffix in OPENERS else path
    return bare.with_suffix("") if path.is_file() and bare.suffix[1:] in languages else path


def _find(prefix: Path, pair: Pair) -> ParallelText | None:
    named_for = prefix.suffix[1:].split("-")
    if len(named_for) == 2 and pair.source in named_for and set(named_for) != set(pair):
        return None  # train.en-de.en is not the English of en-fr
    for stem in (f"{prefix}.{pair}", f"{prefix}.{pair.reversed()}", str(prefix)):
        source, target = (_existing(f"{stem}.{language}") for language in pair)
        if source and target:
            return ParallelText((source, target))
    return None


def _existing(name: str) -> Path | None:
    candidates = (Path(name + ending) for ending in ("", *OPENERS))
    return next((path for path in candidates if path.is_file()), None)


def _not_found(prefixes: Sequence[Path], pair: Pair) -> DataError:
    prefix = prefixes[0]
    return DataError(
        f"There is no {pair} corpus at {', '.join(map(str, prefixes))}. It needs the files "
        f"{prefix}.{pair.source} and {prefix}.{pair.target}, or {prefix}.{pair}.{pair.source} and "
        f"{prefix}.{pair}.{pair.target}, plain or compressed."
    )
