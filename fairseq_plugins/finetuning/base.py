"""The model that a run finetunes, as far as its options and vocabulary go."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_plugins.checkpoint_files import find_checkpoint, open_checkpoint
from fairseq_plugins.checkpoints.names import SaveDir
from fairseq_plugins.checkpoints.stored_config import disarm, stored_options
from fairseq_plugins.models.flat_options import flatten
from fairseq_plugins.tasks.language_settings import stored_settings
from fsdp_mt.corpus.options import TrainedVocabulary
from fsdp_mt.errors import CheckpointError


class Base(NamedTuple):
    path: Path
    options: dict[str, Any]  # of the architecture, flat
    settings: dict[str, Any]  # of the languages
    task_state: dict[str, Any]


def open_base(model: Path, trust: bool) -> Base:
    """Reads no weights, and leaves the checksums to whoever does."""
    if (model / "config.json").is_file():
        raise CheckpointError(f"{model} is a model of transformers. Run `fsdp-mt import` on it.")
    path = find_checkpoint(model)
    state = open_checkpoint(path, share=None, trust=trust)
    disarm(state, path)
    if "language_settings" not in (state.get("task_state") or {}):
        raise CheckpointError(
            f"{path} doesn't carry its vocabulary, as it wasn't trained with the task "
            "fsdp_translation. Convert it with `fsdp-mt import` first."
        )
    options = flatten(stored_options(state, "model"))
    return Base(path, options, stored_settings(state), state["task_state"])


def base_of_run(saving: Any, trust: bool) -> Base:
    """A run that has begun is its own base, and so resumes after the model is gone.

    Args:
        saving: the `checkpoint` node of its config.
    """
    folder = SaveDir(saving)
    for path in sorted(folder.checkpoints(), key=folder.last.__ne__):
        with contextlib.suppress(CheckpointError):  # resuming reports it
            return open_base(path, trust)
    return open_base(Path(saving.finetune_from_model), trust)


def vocabulary_of_model(model: Path, trust: bool) -> TrainedVocabulary:
    """What `prepare --model` builds on."""
    path, _, settings, state = open_base(model, trust)
    if state["subword_model"] is None or state["source_symbols"] != state["target_symbols"]:
        lack = "subword model" if state["subword_model"] is None else "joint dictionary"
        raise CheckpointError(
            f"{path} has no {lack}, so `prepare` can't write data for it. Binarize the data with "
            "fairseq-preprocess and the model's dictionaries."
        )
    return TrainedVocabulary(state["subword_model"], state["source_symbols"], settings["langs"])
