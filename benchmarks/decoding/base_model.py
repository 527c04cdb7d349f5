"""A Transformer with random weights and real subwords, as a checkpoint and as exports."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness.jobs import ROOT
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fsdp_mt.serialization.stored_tensors import read_all


class Models(NamedTuple):
    subwords: Path
    checkpoint: Path
    hf: Path
    ctranslate2: Path


def command(*args: object) -> list[str]:
    return [str(Path(sys.executable).with_name("fsdp-mt")), *map(str, args)]


def environment(checkout: Path = ROOT) -> dict[str, str]:
    """One thread on the CPU, and that checkout's code."""
    threads = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", "CUDA_VISIBLE_DEVICES": ""}
    return {**os.environ, **threads, "PYTHONPATH": str(checkout.resolve())}


def make_models(multi30k: Path, folder: Path, arch: str) -> Models:
    """What the folder has already is used again."""
    data, run = folder / "data", folder / "run"
    models = Models(data / "spm.model", folder / "model.pt", folder / "hf", folder / "ct2")
    splits = ("--train", multi30k / "train", "--valid", multi30k / "val")
    training = (
        *(f"task.data={data}", f"model={arch}", f"checkpoint.save_dir={run}"),
        *("optimization.max_update=1", "dataset.max_tokens=256", "dataset.disable_validation=true"),
        "checkpoint.no_save_optimizer_state=true",
    )
    _make(data, "prepare", "--pairs", "en-de", *splits, "--vocab-size", 8000, "--out", data)
    _make(run, "train", "tiny", *training)
    if not models.checkpoint.exists():
        _make_eager_to_end(run / "checkpoint_last.pt", models.checkpoint)
    for out, kind in (
        (models.hf, ("hf", "--with-src-lang")),
        (models.ctranslate2, ("ctranslate2",)),
    ):
        _make(out, "export", models.checkpoint, "--format", *kind, "--out", out)
    return models


def _make(result: Path, *args: object) -> None:
    if not result.exists():
        subprocess.run(command(*args), env=environment(), check=True, stdout=subprocess.DEVNULL)


def _make_eager_to_end(source: Path, target: Path) -> None:
    """It then gives varied tokens while it must go on, and EOS as soon as it may."""
    state = read_all(open_checkpoint(source).state)
    weights = state["model"]
    weights["decoder.layer_norm.weight"].normal_(generator=torch.Generator().manual_seed(0))
    eos = weights["decoder.output_projection.weight"][2]
    weights["decoder.layer_norm.bias"] += 12 * eos / eos.square().sum()
    torch.save(state, target)
