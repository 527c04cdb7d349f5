"""`fsdp_transformer`: fairseq's Transformer, its flags and parameter names, on our own layers."""

import argparse
import operator
from typing import Any

import torch
from fairseq.distributed import fsdp_wrap
from fairseq.models import register_model
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerDecoderBase,
    TransformerEncoderBase,
    TransformerModel,
    TransformerModelBase,
)
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from fairseq_plugins.models.layers import Cache, DecoderLayer, Dropout, EncoderLayer
from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.errors import OptionError
from fsdp_mt.nn.attention import attention_bias
from fsdp_mt.nn.embedding import Embedding
from fsdp_mt.nn.linear import linear
from fsdp_mt.nn.packing import Packing, pack, unpack

_ON_BY_DEFAULT = ("encoder-normalize-before", "decoder-normalize-before", "share-all-embeddings")

_STOCK_ONLY = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "char_inputs",
    "cross_self_attention",
    "decoder.layers_to_keep",
    "decoder.xformers_att_config",
    "encoder.layers_to_keep",
    "encoder.xformers_att_config",
    "no_cross_attention",
    "quant_noise.pq",
    "quant_noise.scalar",
)


def _with_memory_savers(layer: nn.Module, cfg: Any) -> nn.Module:
    """Recompute inside, shard outside. `fsdp_wrap` does nothing unless the run is sharded."""
    if cfg.checkpoint_activations:
        layer = checkpoint_wrapper(layer, offload_to_cpu=cfg.offload_activations)
    return fsdp_wrap(layer)


class Encoder(TransformerEncoderBase):
    skips_padding = True

    def __init__(self, cfg: Any, dictionary: Any, embed_tokens: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.dropout_module = Dropout(cfg.dropout, "TransformerEncoder")

    def build_encoder_layer(self, cfg: Any) -> nn.Module:
        return _with_memory_savers(EncoderLayer(cfg), cfg)

    def forward(self, src_tokens: Tensor, *unused: Any, **ignored: Any) -> dict[str, list[Tensor]]:
        """The encoder's output in fairseq's form, which is time-first."""
        padding = src_tokens.eq(self.padding_idx)  # (batch, length)
        x, _ = self.forward_embedding(src_tokens)
        bias = attention_bias(padding[:, None, None], x.dtype)
        packing = Packing.of(padding) if self.skips_padding else None
        x = pack(x, packing)
        for layer in self.layers:
            x = layer(x, bias, packing)
        if self.layer_norm is not None:
            x = self.layer_norm(x)
        return {
            "encoder_out": [unpack(x, packing).transpose(0, 1)],
            "encoder_padding_mask": [padding],
            "encoder_embedding": [],
            "encoder_states": [],
            "src_tokens": [],
            "src_lengths": [],
        }


class Decoder(TransformerDecoderBase):
    def __init__(self, cfg: Any, dictionary: Any, embed_tokens: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.dropout_module = Dropout(cfg.dropout, "TransformerDecoder")
        self.need_attn = False

    def build_decoder_layer(self, cfg: Any, no_encoder_attn: bool = False) -> nn.Module:
        return _with_memory_savers(DecoderLayer(cfg), cfg)

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, list[Tensor]],
        incremental_state: dict[str, Any] | None = None,
        full_context_alignment: bool = False,
        skip_padding: bool = False,
        **ignored: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """States of shape (batch, length, embed_dim): of the last token alone, if incremental."""
        padding = prev_output_tokens.eq(self.padding_idx)
        hidden = padding[:, None, None]  # (batch, 1, 1, keys)
        if incremental_state is None and not full_context_alignment:
            steps = torch.arange(prev_output_tokens.size(1), device=hidden.device)
            hidden = hidden | (steps > steps[:, None])

        x = self._embed(prev_output_tokens, incremental_state)
        bias = attention_bias(hidden, x.dtype)
        source_padding = encoder_out["encoder_padding_mask"][0]
        source_bias = attention_bias(source_padding[:, None, None], x.dtype)
        packings = [
            Packing.of(mask) if skip_padding else None for mask in (padding, source_padding)
        ]
        x = pack(x, packings[0])
        source = pack(encoder_out["encoder_out"][0].transpose(0, 1), packings[1])
        caches = self._caches(incremental_state)
        attn = None
        for index, layer in enumerate(self.layers):
            cache = None if caches is None else caches[index]
            need_attn = self.need_attn and index == self.num_layers - 1
            x, attn = layer(x, bias, source, source_bias, cache, need_attn, *packings)
        if self.layer_norm is not None:
            x = self.layer_norm(x)
        if self.project_out_dim is not None:
            x = self.project_out_dim(x)
        return unpack(x, packings[0]), {"attn": [attn]}

    def _embed(self, tokens: Tensor, incremental_state: dict[str, Any] | None) -> Tensor:
        x = self.embed_tokens(tokens if incremental_state is None else tokens[:, -1:])
        x = x * self.embed_scale
        if self.embed_positions is not None:
            x = x + self.embed_positions(tokens, incremental_state=incremental_state)
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x)
        return self.dropout_module(x)

    def output_layer(self, features: Tensor) -> Tensor:
        return linear(features, self.output_projection.weight)

    def _caches(self, incremental_state: dict[str, Any] | None) -> list[Cache] | None:
        if incremental_state is None:
            return None
        key = self._get_full_incremental_state_key("caches")
        return incremental_state.setdefault(key, [{} for _ in range(self.num_layers)])

    def reorder_incremental_state(
        self, incremental_state: dict[str, Any], new_order: Tensor
    ) -> None:
        for cache in self._caches(incremental_state) or ():
            for kind, (keys, values) in cache.items():
                # A sentence's beams share their source, which so changes only when sentences end.
                if kind == "self" or keys.size(0) != new_order.size(0):
                    cache[kind] = (keys[new_order], values[new_order])

    def make_generation_fast_(self, need_attn: bool = False, **ignored: Any) -> None:
        self.need_attn = need_attn


@register_model("fsdp_transformer")
class FsdpTransformer(TransformerModelBase):
    """Under FSDP each layer is a unit, and the root owns the embeddings."""

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        TransformerModel.add_args(parser)
        for flag in _ON_BY_DEFAULT:
            parser.add_argument(
                f"--no-{flag}",
                dest=flag.replace("-", "_"),
                action="store_false",
                default=argparse.SUPPRESS,
                help=f"undo the architecture's --{flag}",
            )

    @classmethod
    def build_model(cls, args: argparse.Namespace | DictConfig, task: Any) -> "FsdpTransformer":
        if isinstance(args, DictConfig):
            args = argparse.Namespace(**OmegaConf.to_container(args, resolve=True))
        cfg = TransformerConfig.from_namespace(args)
        _check(cfg, task)
        return super().build_model(cfg, task)

    @classmethod
    def build_embedding(cls, *args: Any, **kwargs: Any) -> Embedding:
        stock = super().build_embedding(*args, **kwargs)
        return Embedding.from_pretrained(stock.weight, False, stock.padding_idx)

    @classmethod
    def build_encoder(cls, cfg: Any, src_dict: Any, embed_tokens: nn.Embedding) -> Encoder:
        return Encoder(cfg, src_dict, embed_tokens)

    @classmethod
    def build_decoder(cls, cfg: Any, tgt_dict: Any, embed_tokens: nn.Embedding) -> Decoder:
        return Decoder(cfg, tgt_dict, embed_tokens)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        features_only: bool = False,
        **ignored: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits, or else the decoder's last states, of which those of padding are not made."""
        encoded = self.encoder(src_tokens)
        if features_only:
            return self.decoder.extract_features(prev_output_tokens, encoded, skip_padding=True)
        return self.decoder(prev_output_tokens, encoded)


def _check(cfg: Any, task: Any) -> None:
    problems = [
        f"fsdp_transformer has no --{option.replace('.', '-').replace('_', '-')}. Drop it, or use "
        "--arch transformer, which can be sharded too."
        for option in _STOCK_ONLY
        if operator.attrgetter(option)(cfg)
    ]
    for name, side in (("encoder", cfg.encoder), ("decoder", cfg.decoder)):
        if side.attention_heads < 1 or side.embed_dim % side.attention_heads:
            problems.append(
                f"--{name}-embed-dim {side.embed_dim} must be a multiple of "
                f"--{name}-attention-heads {side.attention_heads}."
            )
    if cfg.share_all_embeddings and task.source_dictionary != task.target_dictionary:
        problems.append(
            "--share-all-embeddings needs one dictionary for all languages. Make the data with "
            "--joined-dictionary, or set model.share_all_embeddings=false."
        )
    if cfg.share_all_embeddings and cfg.encoder.embed_dim != cfg.decoder.embed_dim:
        problems.append(
            f"--share-all-embeddings needs equal widths, but the encoder's is "
            f"{cfg.encoder.embed_dim} and the decoder's {cfg.decoder.embed_dim}."
        )
    if problems:
        raise OptionError("\n".join(problems))
