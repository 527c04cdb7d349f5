"""The checks that import none of the libraries: their versions, and the start-up hook."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import _fsdp_mt_hook
from fsdp_mt_cli.diagnosis.finding import REINSTALL, Finding

_SHOWN = ("torch", "fairseq", "fairscale", "hydra-core", "omegaconf", "sacrebleu", "sentencepiece")


def check() -> Iterator[Finding]:
    yield _python()
    yield from _packages()
    yield _hook()


def _python() -> Finding:
    own, version = metadata.metadata("fsdp-mt"), platform.python_version()
    text, wanted = f"{own['Version']}, on Python {version}", own["Requires-Python"]
    if SpecifierSet(wanted).contains(version.rstrip("+"), prereleases=True):
        return Finding("fsdp-mt", text)
    return Finding("fsdp-mt", text, f"Make an environment with Python {wanted}.")


def _packages() -> Iterator[Finding]:
    pinned_by_fairseq = [each for each in _requirements("fairseq") if each.name in _SHOWN]
    wanted = {each.name: each for each in (*pinned_by_fairseq, *_requirements("fsdp-mt"))}
    for name, requirement in wanted.items():
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Finding(name, "is not installed", REINSTALL)
            continue
        unmet = [each for each in requirement.specifier if not each.contains(version, True)]
        if name == "torch" and [each.operator for each in unmet] == ["<"]:
            remedy = f'If something fails, run: pip install "{requirement}"'
            yield Finding(name, f"{version} is newer than any that is tested", remedy, True)
        elif unmet:
            yield Finding(name, f"{version}, but {requirement} is needed", REINSTALL)
        elif name in _SHOWN:
            yield Finding(name, version)


def _requirements(package: str) -> list[Requirement]:
    try:
        listed = map(Requirement, metadata.requires(package) or ())
    except metadata.PackageNotFoundError:
        return []
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


def _hook() -> Finding:
    if any(isinstance(finder, _fsdp_mt_hook._Finder) for finder in sys.meta_path):
        return Finding("hook", "the start-up hook is active")
    if os.environ.get("FSDP_MT_NO_HOOK"):
        return Finding("hook", "the start-up hook is switched off", "Unset FSDP_MT_NO_HOOK.")
    return Finding("hook", "Python has not run fsdp_mt.pth from site-packages", REINSTALL)
