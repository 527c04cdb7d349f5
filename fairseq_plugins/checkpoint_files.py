"""Finds and reads checkpoint files, without running code that may be pickled in them."""

import argparse
import collections
import contextlib
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary
from fairseq.logging import meters

from fsdp_mt.errors import CheckpointError

FORMAT_VERSION = 1

_NUMPY_SCALAR = np.float64(0).__reduce__()[0]

# What fairseq puts into checkpoints besides tensors and plain containers.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    collections.defaultdict,
    Dictionary,
    meters.AverageMeter,
    meters.StopwatchMeter,
    meters.TimeMeter,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("bool", "int32", "int64", "float32", "float64")),
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (_NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
]


@contextlib.contextmanager
def safe_loading(path: str | Path) -> Iterator[None]:
    """Let `torch.load` build the allowed classes, and explain it if the file can't be read."""
    if not Path(path).is_file():
        raise CheckpointError(f"There is no checkpoint {path}. Check the path.")
    # safe_globals takes out all it was given, also what the program had allowed before.
    allowed = set(_ALLOWED) - set(torch.serialization.get_safe_globals())
    try:
        with torch.serialization.safe_globals(list(allowed)):
            yield
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{path} holds a pickled {needed[1]}, and loading that could run any code. "
                "If you trust the file, load it yourself and save it without that object."
            ) from error
        reason = error.strerror if isinstance(error, PermissionError) else "it is damaged"
        raise CheckpointError(
            f"{path} can't be read as a checkpoint: {reason}. Use another one."
        ) from error


def check_format(state: Any, path: str | Path) -> None:
    if not isinstance(state, dict) or "model" not in state:
        raise CheckpointError(f"{path} is not a fairseq checkpoint: it holds no model.")
    version = state.get("fsdp_mt", {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this fsdp-mt reads up to {FORMAT_VERSION}. "
            "Upgrade fsdp-mt."
        )


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A checkpoint whose tensors are mapped from the file, so that only what is used is read."""
    with safe_loading(path):
        mmap = zipfile.is_zipfile(path)  # files from before torch 1.6 can't be mapped
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    check_format(state, path)
    return state


def find_checkpoint(model: Path) -> Path:
    """A checkpoint itself, or the best one of a save directory, or else its last."""
    if not model.is_dir():
        return model
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        if (model / name).is_file():
            return model / name
    raise CheckpointError(
        f"{model} has neither checkpoint_best.pt nor checkpoint_last.pt. Name a checkpoint file, "
        "or the save directory of a run."
    )
