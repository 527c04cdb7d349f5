"""Finds and reads checkpoints of every kind, without running code that may be pickled in them."""

import argparse
import collections
import functools
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import Dictionary
from fairseq.logging import meters

from fairseq_plugins.checkpoints.contents import FORMAT_VERSION, LARGE_PARTS, Checkpoint
from fairseq_plugins.checkpoints.stock_shards import has_stock_shards, join_stock_shards
from fairseq_plugins.checkpoints.stored_config import sanitize_config
from fsdp_mt.errors import CheckpointError, DamagedCheckpointError
from fsdp_mt.interop.foreign_files import describe_file, describe_folder
from fsdp_mt.serialization import shard_files, torch_files
from fsdp_mt.serialization.stored_tensors import Key, map_tensors, read_all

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


def open_checkpoint(
    path: str | Path, share: tuple[int, int] | None = (0, 1), trust: bool = False
) -> Checkpoint:
    """A full or sharded one. Its large tensors are read at each use, and can't be changed.

    Args:
        share: (rank, ranks), for the share of the checksums to check; or None to check none.
        trust: whether it may hold pickled objects, which can run any code.
    """
    path = Path(path)
    read = functools.partial(_read, share=share, trust=trust)
    is_stock_sharded = not path.exists() and has_stock_shards(path)
    state = join_stock_shards(path, read) if is_stock_sharded else read(path)

    def read_if_small(key: Key, tensor: Any) -> Any:
        return tensor if LARGE_PARTS & {key[:1], key[:2]} else read_all(tensor)

    return Checkpoint(path, map_tensors(state, read_if_small))


def open_model(
    path: str | Path, share: tuple[int, int] | None = (0, 1), trust: bool = False
) -> Checkpoint:
    """`open_checkpoint` for a caller that builds from the stored config, which is made safe."""
    checkpoint = open_checkpoint(path, share, trust)
    sanitize_config(checkpoint.state, path)
    return checkpoint


def _read(path: Path, share: tuple[int, int] | None, trust: bool) -> dict[str, Any]:
    try:
        if share:
            torch_files.verify(path, *share)
        state = torch_files.load(path, _ALLOWED, trust)
    except DamagedCheckpointError as error:
        if found := describe_file(path):
            raise DamagedCheckpointError(found) from error
        raise
    if not isinstance(state, dict) or "model" not in state:
        raise CheckpointError(
            describe_file(path) or f"{path} is not a fairseq checkpoint: it holds no model."
        )
    version = Checkpoint(path, state).format_version
    if version is not None and version > FORMAT_VERSION:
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
    raise CheckpointError(
        describe_folder(model)
        or f"{model} has neither checkpoint_best.pt nor checkpoint_last.pt. Name a checkpoint "
        "file, or the save directory of a run."
    )
