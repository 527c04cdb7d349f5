"""A Transformer with random weights and real subwords, as a checkpoint and as exports."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.jobs import ROOT


class Models(NamedTuple):
    subwords: Path
    checkpoint: Path
    hf: Path
    ctranslate2: Path


def command(*args: object) -> list[str]:
    return [str(Path(sys.executable).with_name("fsdp-mt")), *map(str, args)]


def environment(checkout: Path = ROOT) -> dict[str, str]:
    """One thread on the CPU, and that checkout's code."""
    threads = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return {**os.environ, **threads, "PYTHONPATH": str(checkout.resolve())}


def make_models(multi30k: Path, folder: Path, arch: str) -> Models:
    """What the folder has already is used again."""
    data, run = folder / "data", folder / "run"
    models = Models(data / "spm.model", run / "checkpoint_last.pt", folder / "hf", folder / "ct2")
    splits = ("--train", multi30k / "train", "--valid", multi30k / "val")
    training = (
        *(f"task.data={data}", f"model={arch}", f"checkpoint.save_dir={run}"),
        *("optimization.max_update=1", "dataset.max_tokens=256", "dataset.disable_validation=true"),
        "checkpoint.no_save_optimizer_state=true",
    )
    steps = {
        data: ("prepare", "--pairs", "en-de", *splits, "--vocab-size", 8000, "--out", data),
        run: ("train", "tiny", *training),
        models.hf: ("export", run, "--format", "hf", "--with-src-lang", "--out", models.hf),
        models.ctranslate2: ("export", run, "--format", "ctranslate2", "--out", models.ctranslate2),
    }
    for made, args in steps.items():
        if not made.exists():
            subprocess.run(command(*args), env=environment(), check=True, stdout=subprocess.DEVNULL)
    return models
