"""The model that a run finetunes, as far as its options and vocabulary go."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_plugins.checkpoints.reading import find_checkpoint, open_model
from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.config.settings import CheckpointSettings
from fsdp_mt.corpus.preparation.prepare_options import TrainedVocabulary
from fsdp_mt.errors import CheckpointError, OptionError


class BaseModel(NamedTuple):
    path: Path
    options: dict[str, Any]  # of the architecture, flat
    settings: dict[str, Any]  # of the languages
    task_state: dict[str, Any]
    origin: str | None  # the model that it was finetuned from in turn, as its run named it
    saved_at: float | None


def open_base(model: Path, trust: bool) -> BaseModel:
    """Reads no weights, and leaves the checksums to whoever does."""
    checkpoint = open_model(find_checkpoint(model), share=None, trust=trust)
    checkpoint.require_vocabulary("Convert it with `fsdp-mt import` first.")
    return BaseModel(
        path=checkpoint.path,
        options=flatten(checkpoint.options("model")),
        settings=checkpoint.language_settings,
        task_state=checkpoint.task_state,
        origin=checkpoint.options("checkpoint").get("finetune_from_model"),
        saved_at=checkpoint.saved_at,
    )


def refuse_own_folder(model: Path, saving: CheckpointSettings) -> None:
    """For a run that is given nothing but the model's path."""
    folder = SaveDir(saving)
    home = folder.path.resolve()
    if model.resolve() in (home, *(home / path.name for path in folder.checkpoints())):
        raise OptionError(
            f"{model} is the model to finetune, and the run would save over it. Choose "
            "another --save-dir (checkpoint.save_dir in a recipe)."
        )


def base_of_run(model: Path, saving: CheckpointSettings, trust: bool) -> BaseModel:
    """A run that has begun is its own base, and so resumes after the model is gone."""
    return _newest_base(SaveDir(saving), trust) or open_base(model, trust)


def resumed_base(saving: CheckpointSettings, trust: bool) -> BaseModel | None:
    """The checkpoint that the run starts from, if it has one that carries its vocabulary."""
    folder = SaveDir(saving)
    if source := folder.named_source():
        return _base_if_readable(source[1], trust)
    return _newest_base(folder, trust)


def _newest_base(folder: SaveDir, trust: bool) -> BaseModel | None:
    """An older one may lack symbols that the run has added since."""
    if last := _base_if_readable(folder.last, trust):
        return last
    bases = (_base_if_readable(path, trust) for path in folder.checkpoints())
    return max(filter(None, bases), key=lambda base: base.saved_at or 0, default=None)


def _base_if_readable(path: Path, trust: bool) -> BaseModel | None:
    with contextlib.suppress(CheckpointError):  # resuming reports it
        return open_base(path, trust)
    return None


def vocabulary_of_model(model: Path, trust: bool) -> TrainedVocabulary:
    """What `prepare --model` builds on."""
    path, _, settings, state, *_ = open_base(model, trust)
    if state["subword_model"] is None or state["source_symbols"] != state["target_symbols"]:
        lack = "subword model" if state["subword_model"] is None else "joint dictionary"
        raise CheckpointError(
            f"{path} has no {lack}, so `prepare` can't write data for it. Binarize the data with "
            "fairseq-preprocess and the model's dictionaries."
        )
    model_bytes, target_model = state["subword_model"], state.get("target_subword_model")
    return TrainedVocabulary(model_bytes, state["source_symbols"], settings["langs"], target_model)
