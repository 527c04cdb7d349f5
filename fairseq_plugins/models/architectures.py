"""The named sizes of `fsdp_transformer`."""

import functools
from argparse import Namespace
from typing import Any

from fairseq.models import register_model_architecture
from fairseq.models.transformer import base_architecture
from omegaconf import DictConfig

from fairseq_plugins.config.flat_options import complete_node
from fairseq_plugins.models.transformer import FsdpTransformer


def _preset(layers: int, embed: int, ffn: int, heads: int, **more: Any) -> dict[str, Any]:
    """M2M-100's layout. As in fairseq, the decoder's widths follow the encoder's."""
    return {
        "encoder_layers": layers,
        "decoder_layers": layers,
        "encoder_embed_dim": embed,
        "encoder_ffn_embed_dim": ffn,
        "encoder_attention_heads": heads,
        "decoder_attention_heads": heads,
        "encoder_normalize_before": True,
        "decoder_normalize_before": True,
        **more,
    }


_M2M = {"share_all_embeddings": True, "attention_dropout": 0.1}

_PRESETS = {
    "fsdp_transformer": _preset(6, 512, 2048, 8),
    "fsdp_transformer_tiny": _preset(4, 128, 256, 4),
    "fsdp_transformer_base": _preset(6, 512, 2048, 8),
    "fsdp_transformer_big": _preset(6, 1024, 4096, 16, dropout=0.3),
    "fsdp_transformer_m2m_418m": _preset(12, 1024, 4096, 16, **_M2M),
    "fsdp_transformer_m2m_1_2b": _preset(24, 1024, 8192, 16, **_M2M),
    "fsdp_transformer_m2m_12b": _preset(24, 4096, 16384, 16, **_M2M),
}


def _apply(preset: dict[str, Any], args: Namespace | DictConfig) -> None:
    if isinstance(args, DictConfig):
        complete_node(args, FsdpTransformer, functools.partial(_apply, preset))
        return
    for key, value in preset.items():
        vars(args).setdefault(key, value)
    base_architecture(args)


for _name, _values in _PRESETS.items():
    register_model_architecture("fsdp_transformer", _name)(functools.partial(_apply, _values))
