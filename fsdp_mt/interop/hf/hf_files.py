"""Loads the files of a model of transformers, from its folder or the hub. It runs none as code."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.foreign_files import ADAPTER_CONFIG, adapter_advice, lfs_pointer
from fsdp_mt.interop.framing import SUBWORD_FILE

_WHOLE_TOKENIZER = "tokenizer.json"


def find_file(source: str, name: str) -> Path | None:
    """None also if the hub can't be reached, which the loading of the model reports."""
    try:
        path = cached_file(source, name)
    except OSError:
        return None
    return Path(path) if path else None


def load_config(source: str) -> Any:
    if find_file(source, ADAPTER_CONFIG):
        raise CheckpointError(adapter_advice(source))
    return _load(transformers.AutoConfig, source)


def load_tokenizer(
    source: str, files: Sequence[str] = ("vocab.json", SUBWORD_FILE), **options: Any
) -> Any:
    """`files` are those that its kind has in the place of tokenizer.json."""
    folder = Path(source)
    if folder.is_dir() and not any((folder / x).exists() for x in (_WHOLE_TOKENIZER, *files)):
        raise CheckpointError(
            f"{source} has no tokenizer. Add the model's own with `tokenizer.save_pretrained`."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*sacremoses")  # Marian's asks for it, and never uses it
        # The length limit isn't imported, so its value mustn't matter.
        options["model_max_length"] = sys.maxsize
        return _load(transformers.AutoTokenizer, source, list(_gaps(folder, files)), **options)


def load_model(source: str) -> Any:
    # Or, for a model with only .bin weights, it would ask the hub to convert them, and fetch that
    # copy as well. No argument turns this off.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    model, report = _load(
        transformers.AutoModelForSeq2SeqLM,
        source,
        dtype=torch.float32,
        generation_config=transformers.GenerationConfig(),  # which isn't imported either
        output_loading_info=True,
    )
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise CheckpointError(f"{source} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def _load(auto: Any, source: str, hints: Sequence[str] = (), **options: Any) -> Any:
    try:
        return auto.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # each file's reader has errors of its own
        reason = " ".join(str(error).split()) or type(error).__name__
        lines = [f"transformers can't load {source}: {reason}", *_damage(source), *hints]
        raise CheckpointError("\n".join(lines)) from error


def _damage(source: str) -> Iterator[str]:
    """A sentence on each file that is at fault, as transformers' errors often name none."""
    for path in sorted(filter(Path.is_file, Path(source).glob("*"))):
        if pointer := lfs_pointer(path):
            yield pointer
        elif path.suffix == ".json":
            try:
                json.loads(path.read_text(encoding="utf-8"))
            except ValueError as error:
                yield f"{path} is not valid JSON: {error}."


def _gaps(folder: Path, files: Sequence[str]) -> Iterator[str]:
    """A sentence on each file that the tokenizer may lack, of which transformers says nothing."""
    if folder.is_dir():
        is_whole = (folder / _WHOLE_TOKENIZER).exists()
        for name in ("tokenizer_config.json", *(() if is_whole else files)):
            if not (folder / name).exists():
                yield f"{folder} has no {name}. If the model came with one, add it."
