"""Our options and parameter names as those of transformers' Marian, and back.

Marian numbers its symbols in any order, and fairseq has four special ones first. So the rows of
the embeddings and of the output bias move on the way.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.hf import hf_layout
from fsdp_mt.interop.hf.hf_layout import EMBEDDINGS, LOGITS_BIAS, SHARED

MODEL_TYPE = "marian"

_BIAS = "decoder.output_projection.bias"
_SOURCE, _TARGET, _OUTPUT = EMBEDDINGS
_LAYOUT = {
    "encoder_normalize_before": False,
    "decoder_normalize_before": False,
    "encoder_learned_pos": False,
    "decoder_learned_pos": False,
    "layernorm_embedding": False,
    "marian_positions": True,
}


def from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    start = config["decoder_start_token_id"]
    if start not in (config["pad_token_id"], config["eos_token_id"]):
        raise CheckpointError(f"The model's decoder starts from id {start}, not <pad> or </s>.")
    is_tied = config["tie_word_embeddings"]
    return {
        **_LAYOUT,
        **hf_layout.sizes_from_hf(config),
        "output_bias": True,
        "starts_from_pad": start == config["pad_token_id"],
        "share_all_embeddings": is_tied and config["share_encoder_decoder_embeddings"],
        "share_decoder_input_output_embed": is_tied,
    }


def obstacles(options: Mapping[str, Any]) -> Iterator[str]:
    if any(bool(options[name]) != value for name, value in _LAYOUT.items()):
        yield (
            "It has --marian-positions, which only Marian has. Marian normalizes after each "
            "sublayer and has no --layernorm-embedding, unlike this model."
        )
    if options["encoder_embed_dim"] != options["decoder_embed_dim"]:
        yield "Its encoder and its decoder differ in width, and Marian has one width."
    yield from hf_layout.activation_obstacles(options)


def to_config(options: Mapping[str, Any], sizes: Sequence[int], is_joint: bool) -> dict[str, Any]:
    """Without the special ids. `sizes` are those of the source's and the target's vocabulary."""
    shares_all = bool(options["share_all_embeddings"])
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["MarianMTModel"],
        "vocab_size": sizes[0],
        "decoder_vocab_size": sizes[1],
        **hf_layout.sizes_to_hf(options),
        "share_encoder_decoder_embeddings": shares_all and is_joint,
        "tie_word_embeddings": shares_all or bool(options["share_decoder_input_output_embed"]),
    }


def from_weights(
    weights: Mapping[str, Tensor], options: Mapping[str, Any], rows: Sequence[Tensor], shift: Tensor
) -> dict[str, Tensor]:
    """Our model's whole state dict, from theirs.

    Args:
        rows: their row for each of our symbols, in the source and in the target.
        shift: what to add to each of our symbols' bias.
    """
    ours = {
        name.removeprefix("model."): tensor
        for name, tensor in weights.items()
        if ".layers." in name
    }
    ours[_OUTPUT] = weights[EMBEDDINGS[_OUTPUT]][rows[1]]
    for name, side, option in (
        (_SOURCE, 0, "share_all_embeddings"),
        (_TARGET, 1, "share_decoder_input_output_embed"),
    ):
        ours[name] = ours[_OUTPUT] if options[option] else weights[EMBEDDINGS[name]][rows[side]]
    ours[_BIAS] = weights[LOGITS_BIAS][0, rows[1]] + shift
    return ours | hf_layout.fairseq_markers(has_sinusoids=True)


def to_file(
    weights: Mapping[str, Tensor], config: Mapping[str, Any], rows: Sequence[Tensor]
) -> dict[str, Tensor]:
    """For safetensors. `rows` has our row for each of their ids, in the source and the target."""
    theirs = {f"model.{name}": tensor for name, tensor in weights.items() if ".layers." in name}
    bias = weights.get(_BIAS, torch.zeros(len(weights[_OUTPUT])))
    theirs[LOGITS_BIAS] = bias[None, rows[1]]
    if config["share_encoder_decoder_embeddings"]:
        return theirs | {SHARED: weights[_SOURCE][rows[0]]}
    names = [_SOURCE, _TARGET, *[_OUTPUT] * (not config["tie_word_embeddings"])]
    return theirs | {EMBEDDINGS[name]: weights[name][rows[name != _SOURCE]] for name in names}
