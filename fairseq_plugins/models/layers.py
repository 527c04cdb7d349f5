"""The layers of `fsdp_transformer`.

Their states are (batch, length, embed_dim), or (tokens, embed_dim) if a `Packing` comes with them.
"""

from typing import Any

import torch
from fairseq import utils
from fairseq.modules import FairseqDropout, LayerNorm
from torch import Tensor, nn

from fsdp_mt.nn.attention import attend, attention_weights
from fsdp_mt.nn.dropout import dropout
from fsdp_mt.nn.linear import LastLinear, Linear, joint_linear
from fsdp_mt.nn.packing import Packing, pack, unpack

# Keys and values, each (batch, heads, length, head_dim), under "self" and "encoder".
Cache = dict[str, tuple[Tensor, Tensor]]

# fairseq's encoder layers hold these unused copies of their weights, and so do its checkpoints.
FAST_PATH_COPIES = tuple(
    f"{name}_{kind}"
    for name in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
)


class Dropout(FairseqDropout):
    """fairseq's dropout module, which `--retain-dropout` knows, with cheaper masks."""

    @property
    def active_p(self) -> float:
        return self.p if self.training or self.apply_during_inference else 0.0

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return dropout(x, self.active_p, onto)


class Attention(nn.Module):
    """Multi-head attention with the parameter names and initial values of fairseq's."""

    def __init__(self, embed_dim: int, source_dim: int, heads: int, dropout_p: float) -> None:
        super().__init__()
        self.num_heads = heads
        self.dropout_module = Dropout(dropout_p, "MultiheadAttention")
        self.k_proj = Linear(source_dim, embed_dim)
        self.v_proj = Linear(source_dim, embed_dim)
        self.q_proj = Linear(embed_dim, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim)
        gain = 2**-0.5 if source_dim == embed_dim else 1.0
        for projection in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(projection.weight, gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)

    def project(self, x: Tensor, names: str, packing: Packing | None) -> tuple[Tensor, ...]:
        """Some of "qkv", from one product. Each is (batch, heads, length, head_dim)."""
        joint = unpack(joint_linear(x, [getattr(self, f"{name}_proj") for name in names]), packing)
        parts = joint.unflatten(2, (len(names), self.num_heads, -1)).unbind(2)
        return tuple(part.transpose(1, 2) for part in parts)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, packing: Packing | None
    ) -> Tensor:
        mixed = attend(queries, keys, values, bias, self.dropout_module.active_p)
        return self.out_proj(pack(mixed.transpose(1, 2).flatten(start_dim=2), packing))


class _Layer(nn.Module):
    """What both kinds of layer share. Parameters are made in fairseq's order, so a seed gives
    the same initial weights here and there."""

    def __init__(self, cfg: Any, side: Any, name: str) -> None:
        super().__init__()
        self.normalize_before = side.normalize_before
        self.activation_fn = utils.get_activation_fn(str(cfg.activation_fn))
        self.dropout_module = Dropout(cfg.dropout, name)
        self.activation_dropout_module = Dropout(cfg.activation_dropout or cfg.relu_dropout, name)
        self.self_attn = Attention(
            side.embed_dim, side.embed_dim, side.attention_heads, cfg.attention_dropout
        )
        self.self_attn_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)

    def _add_feed_forward(self, cfg: Any, side: Any) -> None:
        self.fc1 = Linear(side.embed_dim, side.ffn_embed_dim)
        self.fc2 = LastLinear(side.ffn_embed_dim, side.embed_dim)
        self.final_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.normalize_before else x

    def _leave(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = self.dropout_module(update, onto=x)
        return x if self.normalize_before else norm(x)

    def _self_attend(
        self, x: Tensor, bias: Tensor, packing: Packing | None, cache: Cache | None = None
    ) -> Tensor:
        normed = self._enter(x, self.self_attn_layer_norm)
        queries, keys, values = self.self_attn.project(normed, "qkv", packing)
        if cache is not None:
            if "self" in cache:
                keys = torch.cat([cache["self"][0], keys], dim=2)
                values = torch.cat([cache["self"][1], values], dim=2)
            cache["self"] = (keys, values)
        update = self.self_attn(queries, keys, values, bias, packing)
        return self._leave(x, update, self.self_attn_layer_norm)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.activation_fn(self.fc1(self._enter(x, self.final_layer_norm)))
        update = self.fc2(self.activation_dropout_module(hidden))
        return self._leave(x, update, self.final_layer_norm)


class EncoderLayer(_Layer):
    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg, cfg.encoder, "TransformerEncoderLayerBase")
        self._add_feed_forward(cfg, cfg.encoder)

    def forward(self, x: Tensor, bias: Tensor, packing: Packing | None = None) -> Tensor:
        return self._feed_forward(self._self_attend(x, bias, packing))

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        for copy in FAST_PATH_COPIES:
            state_dict.pop(f"{name}.{copy}", None)


class DecoderLayer(_Layer):
    def __init__(self, cfg: Any) -> None:
        side = cfg.decoder
        super().__init__(cfg, side, "TransformerDecoderLayerBase")
        self.encoder_attn = Attention(
            side.embed_dim, cfg.encoder.embed_dim, side.attention_heads, cfg.attention_dropout
        )
        self.encoder_attn_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)
        self._add_feed_forward(cfg, side)

    def forward(
        self,
        x: Tensor,
        bias: Tensor,
        source: Tensor,
        source_bias: Tensor,
        cache: Cache | None,
        need_attn: bool,
        packing: Packing | None = None,
        source_packing: Packing | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The new states and, if asked for, the heads' mean attention: (batch, length, source)."""
        x = self._self_attend(x, bias, packing, cache)

        cache = {} if cache is None else cache
        if "encoder" not in cache:
            keys, values = self.encoder_attn.project(source, "kv", source_packing)
            cache["encoder"] = keys.contiguous(), values.contiguous()  # once, not for each token
        keys, values = cache["encoder"]
        normed = self._enter(x, self.encoder_attn_layer_norm)
        (queries,) = self.encoder_attn.project(normed, "q", packing)
        weights = attention_weights(queries, keys, source_bias).mean(dim=1) if need_attn else None
        update = self.encoder_attn(queries, keys, values, source_bias, packing)
        x = self._leave(x, update, self.encoder_attn_layer_norm)

        return self._feed_forward(x), weights
