"""The file with which an export for CTranslate2 is a MODEL. docs/formats.md describes it."""

import json
from pathlib import Path
from typing import NamedTuple

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.framing import Framing

MANIFEST = "fsdp-mt.json"
WEIGHTS = "model.bin"

_VERSION = 1


class Ct2Manifest(NamedTuple):
    languages: list[str]
    pairs: list[Pair]
    tags: list[str]
    framing: Framing
    source_positions: int
    target_positions: int
    has_subwords: bool

    def write(self, folder: Path) -> None:
        fields = {"format_version": _VERSION, **self._asdict(), "framing": self.framing._asdict()}
        (folder / MANIFEST).write_text(json.dumps(fields) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Ct2Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise CheckpointError(
                f"{folder} is a model of CTranslate2 without {MANIFEST}, which has its language "
                "settings. Export it again with `fsdp-mt export --format ctranslate2`."
            )
        try:
            fields = dict(json.loads(path.read_bytes()))
            if (version := fields.pop("format_version")) > _VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, and this fsdp-mt reads up to "
                    f"{_VERSION}. Upgrade fsdp-mt."
                )
            fields["pairs"] = [Pair(*pair) for pair in fields["pairs"]]
            fields["framing"] = Framing(**fields["framing"])
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{path} is damaged ({error}). Export it again.") from error


def is_ct2_folder(path: Path) -> bool:
    is_foreign = (path / WEIGHTS).is_file() and any(path.glob("*_vocabulary.*"))
    return is_foreign or (path / MANIFEST).is_file()
