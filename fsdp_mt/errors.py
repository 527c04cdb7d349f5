"""Errors whose message is meant for the user: the cause, with the values, and what to change."""

import difflib
from collections.abc import Iterable


class FsdpMtError(Exception):
    """The base of our errors. Commands print it without a traceback."""


class OptionError(FsdpMtError):
    """Options that are unknown, invalid or impossible together."""


class DataError(FsdpMtError):
    """A corpus or a data folder that is missing or can't be read."""


class CheckpointError(FsdpMtError):
    """A checkpoint that is missing, unreadable or not for this run."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint of which a file is missing, cut short, changed or from another save."""


class ShardingError(FsdpMtError):
    """A module that can't be sharded, or a use of it that its training state forbids."""


class NotGatheredError(ShardingError):
    """A sharded parameter that is used outside its unit's forward pass."""


class ReplayError(FsdpMtError):
    """A recomputed forward pass that can't repeat the first one."""


class PipelineError(FsdpMtError):
    """A tensor that enters or leaves a pipeline's stage in another shape or type than it must."""


class ExportError(FsdpMtError):
    """A model that another library can't express, or doesn't compute as we do."""


class TrainingError(FsdpMtError):
    """A run that can't go on."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, with a leading space; or nothing."""
    closest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def describe(error: Exception) -> str:
    """The message that a command ends with, for one of our errors or one of the system's."""
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}. Check the path."
    return "\n".join(f"fsdp-mt: {line}" for line in text.splitlines())
