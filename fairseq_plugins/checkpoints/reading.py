"""Finds and reads checkpoints of every kind, without running code that may be pickled in them."""

import argparse
import collections
import functools
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import Dictionary
from fairseq.logging import meters

from fairseq_plugins.checkpoints.stock_shards import has_stock_shards, join_stock_shards
from fsdp_mt.errors import CheckpointError
from fsdp_mt.serialization import shard_files, torch_files
from fsdp_mt.serialization.stored_tensors import Key, map_tensors, read_all

FORMAT_VERSION = 3
EXPORTED_MODEL = "model.pt"

_NUMPY_BUILDERS: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]

# What fairseq puts into checkpoints besides tensors and plain containers.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    collections.defaultdict,
    Dictionary,
    meters.AverageMeter,
    meters.StopwatchMeter,
    meters.TimeMeter,
    np.dtype,
    np.ndarray,  # in the meters of the stock --eval-bleu
    *(type(np.dtype(kind)) for kind in ("bool", "int32", "int64", "float32", "float64")),
    *(
        (build, f"numpy.{core}.multiarray.{build.__name__}")
        for build in _NUMPY_BUILDERS
        for core in ("core", "_core")
    ),
]

# The parts that grow with the model.
_LARGE = {
    ("model",),
    ("last_optimizer_state",),
    ("extra_state", "ema"),
    ("extra_state", "ema_fp32_params"),
}

_are_trusted = False


def format_version(task_state: dict[str, Any]) -> int:
    """The lowest that says all of it, so that earlier releases read what they can."""
    return 3 if task_state.get("language_settings", {}).get("keep_source_eos") else 2


def trust_checkpoints(are_trusted: bool) -> None:
    """Apply `--trust-checkpoint` to this process. fairseq loads files where no config reaches."""
    global _are_trusted
    _are_trusted = are_trusted


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A full or sharded checkpoint, as a full one in memory."""
    return read_all(open_checkpoint(path))


def open_checkpoint(
    path: str | Path, share: tuple[int, int] | None = (0, 1), trust: bool = False
) -> dict[str, Any]:
    """The same, with large tensors that are read whenever they are used, and can't be changed.

    Args:
        share: (rank, ranks), for the share of the checksums to check; or None to check none.
    """
    path = Path(path)
    read = functools.partial(_read, share=share, trust=trust or _are_trusted)
    is_stock_sharded = not path.exists() and has_stock_shards(path)
    state = join_stock_shards(path, read) if is_stock_sharded else read(path)

    def read_if_small(key: Key, tensor: Any) -> Any:
        return tensor if _LARGE & {key[:1], key[:2]} else read_all(tensor)

    return map_tensors(state, read_if_small)


def _read(path: Path, share: tuple[int, int] | None, trust: bool) -> dict[str, Any]:
    if share:
        torch_files.verify(path, *share)
    state = torch_files.load(path, _ALLOWED, trust)
    if not isinstance(state, dict) or "model" not in state:
        raise CheckpointError(f"{path} is not a fairseq checkpoint: it holds no model.")
    version = state.get("fsdp_mt", {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this fsdp-mt reads up to {FORMAT_VERSION}. "
            "Upgrade fsdp-mt."
        )
    paths = shard_files.paths_of(state, path)
    if share:
        for shard in paths[share[0] :: share[1]]:
            torch_files.verify(shard)
    return shard_files.join(state, paths) if paths else state


def find_checkpoint(model: Path) -> Path:
    """A checkpoint itself, a save directory's best or else its last, or an export's only one."""
    if not model.is_dir():
        return model
    for name in ("checkpoint_best.pt", "checkpoint_last.pt", EXPORTED_MODEL):
        if (model / name).is_file():
            return model / name
    if (model / "config.json").is_file() and not (model / "model.bin").exists():  # CTranslate2's
        raise CheckpointError(f"{model} is a model of transformers. Run `fsdp-mt import` on it.")
    raise CheckpointError(
        f"{model} has neither checkpoint_best.pt nor checkpoint_last.pt. Name a checkpoint file, "
        "or the save directory of a run."
    )
