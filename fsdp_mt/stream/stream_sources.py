"""The sources of a run. A source is one corpus in one direction."""

import functools
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_mt.corpus.binary import DatasetReader
from fsdp_mt.corpus.folder import corpus_folders, file_names
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import DataError
from fsdp_mt.stream.sentence_files import SourceSide

_CHECKED_BYTES = 4096


@dataclass(frozen=True)
class Source:
    """Text that is split over folders, or into train, train1 and so on, has a source a part."""

    corpus: str
    pair: Pair
    part: int
    sides: tuple[SourceSide, SourceSide]

    @property
    def name(self) -> str:
        return f"{self.corpus}:{self.pair}" + f":{self.part}" * (self.part > 0)

    @property
    def size(self) -> int:
        return self.sides[0].sentences

    @functools.cached_property
    def fingerprint(self) -> int:
        """A checksum of the lengths of its files, and of their first and last bytes."""
        checksum = 0
        for path in (path for side in self.sides for path in (side.index, side.tokens)):
            with open(path, "rb", buffering=0) as file:
                checksum = zlib.crc32(file.read(_CHECKED_BYTES), checksum)
                file.seek(max(0, (length := file.seek(0, os.SEEK_END)) - _CHECKED_BYTES))
                checksum = zlib.crc32(b"%d" % length + file.read(), checksum)
        return checksum


def find_sources(
    folders: Sequence[Path], split: str, pairs: Sequence[Pair], with_parts: bool = True
) -> list[Source]:
    """Each corpus's text in these directions. `with_parts` takes SPLIT1, SPLIT2 and so on too."""
    sources: list[Source] = []
    parts: dict[tuple[str, Pair], Iterator[int]] = {}
    for folder in folders:
        for corpus, files in corpus_folders(folder).items():
            names = file_names(files.path)
            for pair in filter(files.serves, pairs):
                numbers = parts.setdefault((corpus, pair), itertools.count())
                found = _sides(files.path, names, split, pair)
                for sides in itertools.islice(found, None if with_parts else 1):
                    sources.append(Source(corpus, pair, next(numbers), sides))
    return sources


def _sides(
    folder: Path, names: set[str], split: str, pair: Pair
) -> Iterator[tuple[SourceSide, SourceSide]]:
    for part in itertools.chain([split], (f"{split}{n}" for n in itertools.count(1))):
        stems = (f"{part}.{pair}", f"{part}.{pair.reversed()}")
        stem = next((stem for stem in stems if f"{stem}.{pair.source}.idx" in names), None)
        if stem is None:
            return
        source, target = (_open(folder / f"{stem}.{language}") for language in pair)
        if source.sentences != target.sentences:
            raise DataError(
                f"{source.index} has {source.sentences:,} sentences, but {target.index} has "
                f"{target.sentences:,}. Copy or prepare the data again."
            )
        yield source, target


def _open(prefix: Path) -> SourceSide:
    if reader := DatasetReader.open(prefix):
        return SourceSide(**vars(reader), token_bytes=reader.tokens.stat().st_size)
    raise DataError(
        f"The stream reads only fairseq's mmap format, and {prefix}.idx has another. Binarize the "
        "text with --dataset-impl mmap, or use --loader fairseq."
    )
