"""Our options and parameter names as those of transformers' M2M100 and mBART, and back.

Options are fairseq's flat ones, a config is the contents of `config.json`, and weights are state
dicts. Both libraries count positions from 2, and keep the same shapes.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_mt.errors import CheckpointError

# The options that each model type fixes. Both normalize before each sublayer.
_LAYOUTS = {
    model_type: {
        "encoder_normalize_before": True,
        "decoder_normalize_before": True,
        "encoder_learned_pos": is_mbart,
        "decoder_learned_pos": is_mbart,
        "layernorm_embedding": is_mbart,
    }
    for model_type, is_mbart in (("m2m_100", False), ("mbart", True))
}
_CLASSES = {"m2m_100": "M2M100ForConditionalGeneration", "mbart": "MBartForConditionalGeneration"}
_SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}

# Ours, and theirs.
_OPTIONS = {
    "encoder_embed_dim": "d_model",
    "decoder_embed_dim": "d_model",
    "encoder_ffn_embed_dim": "encoder_ffn_dim",
    "decoder_ffn_embed_dim": "decoder_ffn_dim",
    **{
        f"{side}_{name}": f"{side}_{name}"
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "layerdrop")
    },
    **{name: name for name in ("dropout", "attention_dropout", "activation_dropout")},
}
_ACTIVATIONS = {
    "relu": "relu",
    "relu_squared": "relu2",
    "gelu": "gelu",
    "gelu_fast": "gelu_new",
    "gelu_accurate": "gelu_new",
    "swish": "swish",
    "tanh": "tanh",
    "linear": "linear",
}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | {
    "gelu_fast": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "silu": "swish",
}
EMBEDDINGS = {
    "encoder.embed_tokens.weight": "model.encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight": "model.decoder.embed_tokens.weight",
    "decoder.output_projection.weight": "lm_head.weight",
}
SHARED = "model.shared.weight"
LOGITS_BIAS = "final_logits_bias"
_NO_WEIGHT = re.compile(r".*\.(version|embed_positions\.(_float_tensor|weights))")


def model_type(options: Mapping[str, Any]) -> str:
    """The closer of the two. `obstacles` says whether it fits."""
    return "mbart" if options["layernorm_embedding"] else "m2m_100"


def obstacles(options: Mapping[str, Any]) -> Iterator[str]:
    """Each reason why neither M2M100 nor mBART has this layout, as a sentence."""
    learned = {bool(options[f"{side}_learned_pos"]) for side in ("encoder", "decoder")}
    if not (options["encoder_normalize_before"] and options["decoder_normalize_before"]):
        yield "It normalizes after each sublayer (post-norm), and M2M100 and mBART do so before."
    if options.get("no_token_positional_embeddings"):
        yield "It has no position embeddings, which M2M100 and mBART always add."
    elif learned != {bool(options["layernorm_embedding"])}:
        yield (
            "mBART has --layernorm-embedding and learned positions on both sides, and M2M100 has "
            "none of the three. This model has only some."
        )
    if options["encoder_embed_dim"] != options["decoder_embed_dim"]:
        yield (
            f"Its encoder is {options['encoder_embed_dim']} wide and its decoder "
            f"{options['decoder_embed_dim']}, and M2M100 and mBART have one width."
        )
    limits = (options["max_source_positions"], options["max_target_positions"])
    if learned == {True} and limits[0] != limits[1]:
        yield "It has {} source and {} target positions, and mBART has one number.".format(*limits)
    for name in filter(options.get, ("output_bias", "starts_from_pad")):
        yield f"It has Marian's --{name.replace('_', '-')}, but not its --marian-positions."
    yield from activation_obstacles(options)


def activation_obstacles(options: Mapping[str, Any]) -> Iterator[str]:
    if options["activation_fn"] not in _ACTIVATIONS:
        yield f"transformers has no activation like {options['activation_fn']}."


def to_hf_config(options: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The config of a model without `obstacles`. `options` has all values, defaults too."""
    kind = model_type(options)
    return {
        "model_type": kind,
        "architectures": [_CLASSES[kind]],
        "vocab_size": vocab_size,
        **sizes_to_hf(options),
        "tie_word_embeddings": bool(options["share_all_embeddings"]),
        **_SPECIAL_IDS,
    }


def sizes_to_hf(options: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config that all of transformers' translation models spell alike."""
    return {
        **{theirs: options[ours] for ours, theirs in _OPTIONS.items()},
        "max_position_embeddings": max(
            options["max_source_positions"], options["max_target_positions"]
        ),
        "activation_function": _ACTIVATIONS[options["activation_fn"]],
        "scale_embedding": not options["no_scale_embedding"],
    }


def from_hf_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `fsdp_transformer`, and the two `max_*_positions`.

    Args:
        config: with transformers' defaults filled in, as from `AutoConfig`'s `to_dict`.
    """
    kind = config.get("model_type")
    if kind not in _LAYOUTS:
        raise CheckpointError(
            f"The model's type is {kind}. Only m2m_100, which includes NLLB, mbart and marian are "
            "known."
        )
    sizes = sizes_from_hf(config)
    for name, number in _SPECIAL_IDS.items():
        if config[name] != number:
            raise CheckpointError(f"The model's {name} is {config[name]}, and fairseq's {number}.")
    is_tied = config.get("tie_word_embeddings", True)
    return {
        **_LAYOUTS[kind],
        **sizes,
        "share_all_embeddings": is_tied,
        "share_decoder_input_output_embed": is_tied,
    }


def sizes_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
    if config["activation_function"] not in _OUR_ACTIVATIONS:
        raise CheckpointError(f"fairseq has no activation like {config['activation_function']!r}.")
    for name in ("dropout", "attention_dropout", "activation_dropout"):
        if not 0 <= config[name] <= 1:
            raise CheckpointError(f"The model's {name} is {config[name]}, and not from 0 to 1.")
    return {
        **{ours: config[theirs] for ours, theirs in _OPTIONS.items()},
        "max_source_positions": config["max_position_embeddings"],
        "max_target_positions": config["max_position_embeddings"],
        "activation_fn": _OUR_ACTIVATIONS[config["activation_function"]],
        "no_scale_embedding": not config["scale_embedding"],
    }


def to_hf_weights(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The whole state dict of the config's `ForConditionalGeneration` class."""
    theirs = {
        EMBEDDINGS.get(name, f"model.{name}"): tensor
        for name, tensor in weights.items()
        if not _NO_WEIGHT.fullmatch(name)
    }
    theirs[SHARED] = weights["encoder.embed_tokens.weight"]
    if config["model_type"] == "mbart":
        theirs[LOGITS_BIAS] = theirs[SHARED].new_zeros(1, config["vocab_size"])
    return theirs


def to_hf_file(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The same for safetensors, which stores no tensor under two names."""
    theirs = to_hf_weights(weights, config)
    for name in EMBEDDINGS.values():
        table = theirs.pop(name)
        if not config["tie_word_embeddings"]:
            theirs[name] = table.clone()
    return theirs


def from_hf_weights(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The whole state dict of our model, from one of theirs, which may hold tied weights once."""
    if LOGITS_BIAS in weights and weights[LOGITS_BIAS].any():
        raise CheckpointError(f"The model's {LOGITS_BIAS} is not zero, and fairseq has none.")
    tables = [name for name in (SHARED, *EMBEDDINGS.values()) if name in weights]
    if not tables:
        raise CheckpointError(f"The model has no {SHARED}, so it is not a translation model.")
    ours = {
        name.removeprefix("model."): tensor
        for name, tensor in weights.items()
        if name not in (*tables, LOGITS_BIAS) and not _NO_WEIGHT.fullmatch(name)
    }
    is_tied = config.get("tie_word_embeddings", True)
    for name, theirs in EMBEDDINGS.items():
        ours[name] = weights[tables[0] if is_tied or theirs not in weights else theirs]
    return ours | fairseq_markers(has_sinusoids=config["model_type"] == "m2m_100")


def fairseq_markers(has_sinusoids: bool) -> dict[str, Tensor]:
    """The entries of our state dict that are no weights."""
    markers = {}
    for side in ("encoder", "decoder"):
        # Without its version, fairseq takes a file for an old one, and drops the last layer norm.
        markers[f"{side}.version"] = torch.tensor([3.0])
        if has_sinusoids:
            markers[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    return markers
