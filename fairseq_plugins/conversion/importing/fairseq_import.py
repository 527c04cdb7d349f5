"""Reads a Transformer of stock fairseq, whichever release has saved it."""

from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerModelBase,
    base_architecture,
)

from fairseq_plugins.checkpoints.reading import open_model
from fairseq_plugins.checkpoints.stock_state import without_copies
from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.conversion.importing.fairseq_files import Companions, find_stock_checkpoint
from fairseq_plugins.conversion.importing.fairseq_vocabulary import read_vocabulary
from fairseq_plugins.finetuning.fixed_options import architecture_of
from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.pretrained_model import PretrainedModel
from fsdp_mt.serialization.stored_tensors import read_all

_SOURCE, _TARGET = (f"{side}.embed_tokens.weight" for side in ("encoder", "decoder"))
_OUTPUT = "decoder.output_projection.weight"
_DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")


def read_stock(source: Path, given: Companions, trust: bool) -> tuple[PretrainedModel, list[str]]:
    """The model, and a line on each file that was taken with it."""
    path = find_stock_checkpoint(source)
    checkpoint = open_model(path, trust=trust)
    stored = flatten(checkpoint.options("model"))
    name = stored.get("arch") or stored.get("_name")
    # Forks, such as NLLB's, have sizes of their own. The weights tell whether they are more.
    is_transformer = issubclass(
        ARCH_MODEL_REGISTRY.get(name, TransformerModelBase), TransformerModelBase
    )
    if not (name and is_transformer and {_SOURCE, _TARGET} <= checkpoint.weights.keys()):
        raise CheckpointError(
            f"{path} holds a {name or 'model without options'}. Only fairseq's encoder-decoder "
            "Transformer, which includes mBART, can be imported."
        )
    rows = (len(checkpoint.weights[_SOURCE]), len(checkpoint.weights[_TARGET]))
    vocabulary, notes = read_vocabulary(checkpoint, given, rows)
    options = _options(name, stored, checkpoint.weights)
    weights = _weights(read_all(without_copies(checkpoint.weights)), options)
    return PretrainedModel(options, weights, **vocabulary), notes


def _options(name: str, stored: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Old files lack the newer options, so the weights decide where they can."""
    args = Namespace(**{key: value for key, value in stored.items() if value is not None})
    ARCH_CONFIG_REGISTRY.get(name, base_architecture)(args)
    base_architecture(args)
    options = architecture_of(vars(args)) | {key: vars(args)[key] for key in _DROPOUTS}
    options["layernorm_embedding"] = "encoder.layernorm_embedding.weight" in weights
    for side, text in (("encoder", "source"), ("decoder", "target")):
        positions = weights.get(f"{side}.embed_positions.weight")
        options[f"{side}_learned_pos"] = positions is not None
        if positions is not None:
            options[f"max_{text}_positions"] = len(positions) - 2  # they are counted from 2
    return options


def _weights(weights: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Under today's names, in fp32, and with each tied tensor stored once."""
    stand_in = Dictionary()  # fairseq's model knows the old names, and needs no sizes for that
    task = SimpleNamespace(source_dictionary=stand_in, target_dictionary=stand_in)
    with torch.device("meta"):
        cfg = TransformerConfig.from_namespace(Namespace(**options))
        cfg.adaptive_softmax_cutoff = None  # this alone does need them, and is refused later
        TransformerModelBase.build_model(cfg, task).upgrade_state_dict(weights)
    weights = {name: tensor.float() for name, tensor in weights.items()}
    if options["share_all_embeddings"] or options["share_decoder_input_output_embed"]:
        weights[_TARGET] = weights[_OUTPUT]
    if options["share_all_embeddings"]:
        weights[_SOURCE] = weights[_OUTPUT]
    return weights | {f"{side}.version": torch.tensor([3.0]) for side in ("encoder", "decoder")}
