"""What a check reports."""

from typing import NamedTuple

REINSTALL = 'Run this in a clone of fsdp-mt: pip install "pip<24.1" && pip install .'


class Finding(NamedTuple):
    topic: str
    text: str
    remedy: str | None = None  # only a problem or a warning has one
    is_warning: bool = False  # it may well work
