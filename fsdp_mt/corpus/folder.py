"""The files of a data folder."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import DataError

FORMAT_VERSION = 1
MANIFEST = "prepared.json"
REPORT = "report.json"
SUBWORD_MODEL = "spm.model"
MAIN_CORPUS = "main"


class CorpusFiles(NamedTuple):
    path: Path  # the folder of its SPLIT.PAIR.LANG files
    pairs: frozenset[Pair] | None  # None for all that have files, in either direction

    def serves(self, pair: Pair) -> bool:
        return self.pairs is None or pair in self.pairs


def corpus_folders(folder: Path) -> dict[str, CorpusFiles]:
    """The corpora of a data folder, by name. The first is the one that fairseq's loader reads."""
    return {MAIN_CORPUS: CorpusFiles(folder, None)}


def data_folders(data: object) -> list[Path]:
    """The folders that a task's `data` joins with colons. The first has the dictionaries."""
    return [Path(folder) for folder in str(data).split(os.pathsep)] if data else []


def binarized_pairs(folder: Path, split: str) -> set[Pair]:
    """The directions for which the folder has a split in fairseq's format, whoever wrote it."""
    names = (path.name[len(split) + 1 :].split(".") for path in folder.glob(f"{split}.*-*.*.idx"))
    pairs = {Pair(*name[0].split("-")) for name in names if name[0].count("-") == 1}
    # Two directions with the same corpus share their files, and fairseq finds the reverse ones.
    listed = prepared_pairs(folder) if (folder / MANIFEST).is_file() else []
    return pairs | {pair for pair in listed if pair.reversed() in pairs}


def raw_files(folder: Path, split: str, pair: Pair) -> tuple[Path, Path]:
    """The source and the reference, as text. Beside the binary files, fairseq would load these."""
    source, target = (folder / "raw" / f"{split}.{pair}.{language}" for language in pair)
    return source, target


def prepared_pairs(folder: Path) -> list[Pair]:
    """The directions of a folder that `fsdp-mt prepare` wrote."""
    path = folder / MANIFEST
    if not path.is_file():
        raise DataError(
            f"{folder} has no {MANIFEST}, and so no raw references. Make it with `fsdp-mt prepare`."
        )
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise DataError(f"{folder} was prepared by a newer fsdp-mt. Upgrade this one.")
        return parse_pairs(",".join(manifest["pairs"]))
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged. Prepare the data again.") from error
