"""A pretrained model as a checkpoint that holds only weights, and the folder around it."""

import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from fairseq.modules import SinusoidalPositionalEmbedding
from omegaconf import OmegaConf

from fairseq_plugins.checkpoints.contents import Checkpoint, default_config, model_state
from fairseq_plugins.checkpoints.stored_languages import LANGUAGE_SETTINGS
from fairseq_plugins.config.model_options import complete_options
from fairseq_plugins.finetuning.growth import grown
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import FsdpTranslationTask, inference_config
from fsdp_mt.corpus.binary import dictionary_text
from fsdp_mt.corpus.folder import SUBWORD_MODEL
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.pretrained_model import PretrainedModel
from fsdp_mt.serialization import torch_files
from fsdp_mt.sharding.shard_layout import misfits

# A run that is told to save here refuses to resume from this name, and so can't overwrite it.
_CHECKPOINT = "checkpoint_last.pt"


def as_checkpoint(pretrained: PretrainedModel) -> Checkpoint:
    settings = {
        key: value for key, value in pretrained.settings.items() if key in LANGUAGE_SETTINGS
    }
    task = vars(to_stock_args(inference_config())) | settings
    main = (task["encoder_langtok"], "tgt" if task["decoder_langtok"] else None)
    task["langtoks"] = {"main": main} | {k: tuple(v) for k, v in (task["langtoks"] or {}).items()}
    directions = pretrained.directions or [
        f"{source}-{target}" for source, target in itertools.permutations(task["langs"], 2)
    ]
    task_state = {
        "language_settings": {name: task[name] for name in LANGUAGE_SETTINGS}
        | {"lang_pairs": directions},
        "directions": directions,
        "source_symbols": pretrained.source_symbols,
        "target_symbols": pretrained.target_symbols,
        "subword_model": pretrained.subword_model,
        "hf_tokenizer": pretrained.hf_tokenizer,
    }
    rare = {key: getattr(pretrained, key) for key in ("target_subword_model", "hf_symbols")}
    task_state |= {key: value for key, value in rare.items() if value}
    cfg = default_config()
    cfg["model"] = complete_options(Namespace(**{"_name": "fsdp_transformer"} | pretrained.options))
    cfg["task"] = task | {"_name": "fsdp_translation", "lang_pairs": directions[:1]}
    return Checkpoint(Path(_CHECKPOINT), model_state(cfg, pretrained.weights, task_state))


def with_language_tokens(checkpoint: Checkpoint) -> Checkpoint:
    """A bilingual model uses none, but fairseq's multilingual task wants rows for them."""
    own = checkpoint.task_state
    settings, larger = own["language_settings"], dict(own)
    tokens = [get_lang_tok(code, settings["lang_tok_style"]) for code in settings["langs"]]
    for side in ("source_symbols", "target_symbols"):
        known = set(own[side])
        larger[side] = [*own[side], *(token for token in tokens if token not in known)]
    return grown(checkpoint, larger)


def _task_of(checkpoint: Checkpoint) -> FsdpTranslationTask:
    source, target = checkpoint.task_state["directions"][0].split("-")
    args = to_stock_args(inference_config(source_lang=source, target_lang=target))
    return FsdpTranslationTask.from_state(args, checkpoint.task_state)


def build(checkpoint: Checkpoint, source: str) -> tuple[FsdpTranslationTask, Any]:
    """The task, and a model that computes with the checkpoint's own tensors, if they fit."""
    task, model = build_empty(checkpoint, source, "imported")
    torch.nn.Module.load_state_dict(model, checkpoint.weights, assign=True)
    for module in model.modules():
        if isinstance(module, SinusoidalPositionalEmbedding):
            module.weights = None  # it makes them again
    return task, model.eval()


def build_empty(checkpoint: Checkpoint, source: str, fate: str) -> tuple[FsdpTranslationTask, Any]:
    """The same with a model that has only shapes. `fate` is what then can't be done, in errors."""
    task = _task_of(checkpoint)
    try:
        with torch.device("meta"):
            model = task.build_model(OmegaConf.create(checkpoint.model_node))
    except OptionError as error:
        raise CheckpointError(f"{source} can't be {fate}.\n{error}") from error
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if problems := misfits(checkpoint.weights, shapes):
        raise CheckpointError(
            "\n".join([f"The weights of {source} are not those of a plain Transformer.", *problems])
        )
    return task, model


def write_folder(checkpoint: Checkpoint, folder: Path) -> None:
    """The checkpoint needs no other file. Those are for people, and for fairseq's commands."""
    torch_files.write(checkpoint.state, folder / _CHECKPOINT)
    task = checkpoint.task_state
    texts = {"langs.txt": "".join(f"{code}\n" for code in task["language_settings"]["langs"])}
    is_joint = task["source_symbols"] == task["target_symbols"]
    for side in ("source", "target"):
        name = "dict.txt" if is_joint else f"{side}_dict.txt"
        texts[name] = dictionary_text(task[f"{side}_symbols"])
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    if subwords := checkpoint.subwords:
        subwords.save(folder / SUBWORD_MODEL)
