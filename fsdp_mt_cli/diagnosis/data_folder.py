"""Checks every token of a data folder."""

from collections.abc import Iterator
from pathlib import Path

from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt_cli.diagnosis.finding import Finding


def check(folder: Path) -> Iterator[Finding]:
    files = FolderCheck(folder, whole=True)
    if not (folder.is_dir() and files.corpora):
        yield Finding("data", f"{folder} has no binarized data", "Check the path.")
    elif problems := dict.fromkeys(files.problems()):
        yield from (Finding("data", fault.cause, fault.remedy) for fault in problems)
    else:
        count = sum(len(each.corpora) for each in files.named_corpora.values())
        yield Finding("data", f"{folder} has {count} corpora, and no fault")
