"""Says what a path holds, if it was given as a model and isn't one of the expected kind."""

import re
from pathlib import Path

from fsdp_mt.corpus.folder import MANIFEST

ADAPTER_CONFIG = "adapter_config.json"
HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(?<!\.pt)")

_CONFIG = "config.json"
_LFS_POINTER = b"version https://git-lfs"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_OTHER_WEIGHTS = {
    "tf_model*.h5": "TensorFlow",
    "flax_model*.msgpack": "Flax",
    "rust_model.ot": "Rust",
    "*.onnx": "ONNX",
    "*.gguf": "GGUF",
}


def lfs_pointer(path: Path) -> str | None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return f"{path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`."
    return None


def adapter_advice(source: str | Path) -> str:
    return (
        f"{source} is a PEFT adapter, as its {ADAPTER_CONFIG} shows. Merge it into its base model "
        "first, with PEFT's `merge_and_unload`. Save the result and its tokenizer to a new folder, "
        "and run `fsdp-mt import` on that."
    )


def why_not_importable(folder: Path) -> str | None:
    """For the folder of another library. None if it may be a whole model of transformers."""
    # Beside a whole model too, for transformers would load that without the adapter's changes.
    if (folder / ADAPTER_CONFIG).is_file():
        return adapter_advice(folder)
    has_config = (folder / _CONFIG).is_file()
    if _has(folder, *_WEIGHTS):
        return None if has_config else f"{folder} has weights of transformers, but no {_CONFIG}."
    if _has(folder, "model.bin") and _has(folder, _CONFIG, "*_vocabulary.*"):
        return (
            f"{folder} is a model of CTranslate2, which only that library reads. Name the model "
            "that it was converted from."
        )
    for pattern, name in _OTHER_WEIGHTS.items():
        if _has(folder, pattern):
            return f"{folder} has only {name} weights. Name a copy of the model for PyTorch."
    has_tokenizer = _has(folder, "tokenizer.json", "tokenizer_config.json")
    if has_tokenizer and not _has(folder, "*.safetensors", "*.pt"):
        return f"{folder} has a tokenizer, but no weights. Name the folder of the whole model."
    return None


def describe_folder(folder: Path) -> str | None:
    """For one that has no checkpoint."""
    if reason := why_not_importable(folder):
        return reason
    if (folder / _CONFIG).is_file():
        return f"{folder} is a model of transformers. Run `fsdp-mt import` on it."
    if (folder / MANIFEST).is_file():
        return f"{folder} is a data folder, and holds no model. Name the save directory of a run."
    # As in the hub's cache, and in the output of transformers' Trainer.
    for pattern in ("snapshots/*", "checkpoint-*"):
        if inner := sorted(filter(Path.is_dir, folder.glob(pattern))):
            return (
                f"{folder} has models of transformers only in its subfolders. Run `fsdp-mt import` "
                f"on one, such as {inner[-1]}."
            )
    return None


def describe_file(path: Path) -> str | None:
    """For one that couldn't be read as a checkpoint."""
    if not path.exists():
        name = HUB_NAME.fullmatch(str(path))
        if name and not Path(name[1]).exists():
            return (
                f"There is no checkpoint {path}. Check the path, or if it is a model on the hub, "
                "run `fsdp-mt import` on it."
            )
        return None
    if not path.is_file():
        return None
    if pointer := lfs_pointer(path):
        return pointer
    if path.suffix != ".pt" and _has(path.parent, _CONFIG, ADAPTER_CONFIG):
        return f"{path} is not a checkpoint. {describe_folder(path.parent)}"
    return None


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
