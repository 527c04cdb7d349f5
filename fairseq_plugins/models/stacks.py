"""The encoder and the decoder of `fsdp_transformer`.

Each is three kinds of step on a `Pass`: `embed`, `apply_layer` and `finish`. Their `forward` takes
all the steps, and a pipeline shares the same steps out among its stages.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.distributed import fsdp_wrap
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerDecoderBase,
    TransformerEncoderBase,
)
from torch import Tensor, nn

from fairseq_plugins.adapters.module_adapter import incremental_key
from fairseq_plugins.models.layers import Cache, DecoderLayer, Dropout, EncoderLayer
from fairseq_plugins.models.positions import MarianPositionalEmbedding, embed_positions
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.side import Side
from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.nn.attention import attention_bias
from fsdp_mt.nn.embedding import Embedding
from fsdp_mt.nn.linear import linear
from fsdp_mt.nn.packing import Packing


@dataclass
class Pass:
    """What one forward pass has made so far. Its states are (tokens, embed_dim)."""

    source: Side
    target: Any = None  # a Side, where there is a decoder
    encoded: Any = None
    decoded: Any = None
    is_causal: bool = True
    attention: Tensor | None = None  # of the last layer, if it was asked for

    @functools.cached_property
    def encoder_bias(self) -> Tensor:
        return attention_bias(self.source.hidden_from(self.source), self.encoded.dtype)

    @functools.cached_property
    def decoder_biases(self) -> tuple[Tensor, Tensor]:
        """For the attention to the target and to the source."""
        target, dtype = self.target, self.decoded.dtype
        return (
            attention_bias(target.hidden_from(target, self.is_causal), dtype),
            attention_bias(self.source.hidden_from(target), dtype),
        )


def _with_memory_savers(layer: nn.Module, cfg: TransformerConfig) -> nn.Module:
    """Recompute inside, shard outside. `fsdp_wrap` does nothing unless the run is sharded."""
    if cfg.checkpoint_activations:
        layer = checkpoint_wrapper(layer, offload_to_cpu=cfg.offload_activations)
    return fsdp_wrap(layer)


def _choose_positions(stack: Any, cfg: TransformerConfig) -> None:
    if getattr(cfg, "marian_positions", False):
        width = stack.embed_positions.embedding_dim
        stack.embed_positions = MarianPositionalEmbedding(width, stack.padding_idx)


def _embed(stack: Any, side: Side, starts_from_pad: bool = False) -> Tensor:
    table = stack.embed_tokens
    x = table(side.tokens, side.distinct) if isinstance(table, Embedding) else table(side.tokens)
    if starts_from_pad:  # as an input, padding gets no gradient
        pad = table(side.tokens.new_full((1,), stack.padding_idx)).detach()
        is_first = side.positions.to(x.device) == stack.padding_idx + 1
        x = torch.where(is_first[:, None], pad, x)
    x = x * stack.embed_scale
    if stack.embed_positions is not None:
        x = x + embed_positions(stack.embed_positions, side.positions, side.segments)
    if stack.layernorm_embedding is not None:
        x = stack.layernorm_embedding(x)
    return stack.dropout_module(x)


class Encoder(TransformerEncoderBase):
    skips_padding = True

    def __init__(self, cfg: TransformerConfig, dictionary: Any, embed_tokens: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.dropout_module = Dropout(cfg.dropout, "TransformerEncoder")
        _choose_positions(self, cfg)

    def build_encoder_layer(self, cfg: TransformerConfig) -> nn.Module:
        return _with_memory_savers(EncoderLayer(cfg), cfg)

    def embed(self, state: Pass) -> None:
        state.encoded = _embed(self, state.source)

    def apply_layer(self, layer: nn.Module, state: Pass) -> None:
        state.encoded = layer(state.encoded, state.encoder_bias, state.source.packing)

    def finish(self, state: Pass) -> None:
        if self.layer_norm is not None:
            state.encoded = self.layer_norm(state.encoded)

    def forward(
        self, src_tokens: Tensor, *unused: Any, batch: PackedBatch | None = None, **ignored: Any
    ) -> dict[str, list[Tensor]]:
        """The encoder's output in fairseq's form, which is time-first."""
        if batch is None:
            padding = src_tokens.eq(self.padding_idx)
            packing = Packing.of(padding) if self.skips_padding else None
            state = Pass(Side.of(src_tokens, self.padding_idx, packing))
        else:
            state, padding = Pass(batch.source), batch.source.segments == 0
        self.embed(state)
        for layer in self.layers:
            self.apply_layer(layer, state)
        self.finish(state)
        return {
            "encoder_out": [state.source.packing.unpack(state.encoded).transpose(0, 1)],
            "encoder_padding_mask": [padding],
            "encoder_embedding": [],
            "encoder_states": [],
            "src_tokens": [],
            "src_lengths": [],
        }


class Decoder(TransformerDecoderBase):
    starts_from_pad = False  # for models that were pickled without it

    def __init__(self, cfg: TransformerConfig, dictionary: Any, embed_tokens: nn.Embedding) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.dropout_module = Dropout(cfg.dropout, "TransformerDecoder")
        self.need_attn = False
        self.starts_from_pad = bool(getattr(cfg, "starts_from_pad", False))
        _choose_positions(self, cfg)
        if getattr(cfg, "output_bias", False):
            self.output_projection.bias = nn.Parameter(torch.zeros(len(dictionary)))

    def build_decoder_layer(
        self, cfg: TransformerConfig, no_encoder_attn: bool = False
    ) -> nn.Module:
        return _with_memory_savers(DecoderLayer(cfg), cfg)

    def embed(self, state: Pass) -> None:
        state.decoded = _embed(self, state.target, self.starts_from_pad)

    def apply_layer(
        self, layer: nn.Module, state: Pass, cache: Cache | None = None, need_attn: bool = False
    ) -> None:
        bias, source_bias = state.decoder_biases
        state.decoded, state.attention = layer(
            *(state.decoded, bias, state.target.packing),
            *(state.encoded, source_bias, state.source.packing, cache, need_attn),
        )

    def finish(self, state: Pass) -> None:
        if self.layer_norm is not None:
            state.decoded = self.layer_norm(state.decoded)
        if self.project_out_dim is not None:
            state.decoded = self.project_out_dim(state.decoded)

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, list[Tensor]],
        incremental_state: dict[str, Any] | None = None,
        full_context_alignment: bool = False,
        batch: PackedBatch | None = None,
        **ignored: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """States of shape (batch, length, embed_dim): of the last token alone, if incremental.

        With a `batch`, they are those of its computed tokens: (tokens, embed_dim).
        """
        caches = self._caches(incremental_state)
        if batch is None:
            describe = Side.of if caches is None else Side.of_last
            source = Side.of_mask(encoder_out["encoder_padding_mask"][0])
            state = Pass(source, describe(prev_output_tokens, self.padding_idx))
        else:
            state = Pass(batch.source, batch.target)
        state.is_causal = caches is None and not full_context_alignment
        if not (caches and all(caches)):  # or else every layer has its keys and values of it
            state.encoded = state.source.packing.pack(encoder_out["encoder_out"][0].transpose(0, 1))

        self.embed(state)
        for index, layer in enumerate(self.layers):
            need_attn = self.need_attn and index == self.num_layers - 1
            self.apply_layer(layer, state, caches[index] if caches else None, need_attn)
        self.finish(state)
        features = state.target.packing.unpack(state.decoded) if batch is None else state.decoded
        return features, {"attn": [state.attention]}

    def output_layer(self, features: Tensor) -> Tensor:
        return linear(features, self.output_projection.weight, self.output_projection.bias)

    def _caches(self, incremental_state: dict[str, Any] | None) -> list[Cache] | None:
        if incremental_state is None:
            return None
        key = incremental_key(self, "caches")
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
