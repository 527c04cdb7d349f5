"""The layers of `fsdp_transformer`.

Their states are (tokens, embed_dim). A `Packing` comes with them, which gives attention its rows.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.models.transformer import TransformerConfig
from fairseq.models.transformer.transformer_config import EncDecBaseConfig
from fairseq.modules import FairseqDropout, LayerNorm
from torch import Tensor, nn

from fairseq_plugins.checkpoints.stock_state import FAST_PATH_COPIES
from fsdp_mt.nn.attention import attend, attention_weights
from fsdp_mt.nn.compiled import compiled
from fsdp_mt.nn.dropout import dropout
from fsdp_mt.nn.linear import LastLinear, Linear, joint_linear
from fsdp_mt.nn.packing import Packing
from fsdp_mt.search.caches import LayerCache
from fsdp_mt.torch_compat import quick_children

# Keys and values, each (batch, heads, length, head_dim), under "self" and "encoder".
Cache = dict[str, tuple[Tensor, Tensor]]


class Dropout(FairseqDropout):
    """fairseq's dropout module, which `--retain-dropout` knows, with cheaper masks."""

    by_torch = False

    @property
    def active_p(self) -> float:
        return self.p if self.training or self.apply_during_inference else 0.0

    def forward(self, x: Tensor, onto: Tensor | None = None, redraws: bool = False) -> Tensor:
        return dropout(x, self.active_p, onto, redraws=redraws, by_torch=self.by_torch)


def use_torchs_dropout(model: nn.Module) -> None:
    """Graphs and the compiler see only torch's own generator, so a CPU must draw from it too."""
    for module in model.modules():
        if isinstance(module, Dropout):
            module.by_torch = True


@quick_children("q_proj", "k_proj", "v_proj", "out_proj", "dropout_module")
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

    def project(self, x: Tensor, names: str, packing: Packing) -> list[Tensor]:
        """Some of "qkv", from one matmul. Each is (rows, heads, length, head_dim)."""
        joint = joint_linear(x, [getattr(self, f"{name}_proj") for name in names])
        if packing.places is not None:
            joint = packing.unpack(joint, clean=False)
        if len(names) == 1:
            return [joint.view(*packing.shape, self.num_heads, -1).transpose(1, 2)]
        parts = joint.view(*packing.shape, len(names), self.num_heads, -1).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, packing: Packing
    ) -> Tensor:
        drop = self.dropout_module
        mixed = attend(queries, keys, values, bias, drop.active_p, drop.by_torch)
        return self.out_proj(packing.pack(mixed.transpose(1, 2)).flatten(start_dim=1))


@quick_children("self_attn", "self_attn_layer_norm", "dropout_module")
@quick_children("fc1", "fc2", "final_layer_norm", "activation_dropout_module")
class _Layer(nn.Module):
    """What both kinds of layer share. Parameters are made in fairseq's order, so a seed gives
    the same initial weights here and there."""

    compiled_shape: torch.Size | None = None  # of the rows for which it is compiled

    def __init__(self, cfg: TransformerConfig, side: EncDecBaseConfig, name: str) -> None:
        super().__init__()
        self.normalize_before = side.normalize_before
        activation = str(cfg.activation_fn)  # for swish, fairseq returns a class
        self.activation_fn = (
            F.silu if activation == "swish" else utils.get_activation_fn(activation)
        )
        self.dropout_module = Dropout(cfg.dropout, name)
        self.activation_dropout_module = Dropout(cfg.activation_dropout or cfg.relu_dropout, name)
        self.self_attn = Attention(
            side.embed_dim, side.embed_dim, side.attention_heads, cfg.attention_dropout
        )
        self.self_attn_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)

    def _add_feed_forward(self, cfg: TransformerConfig, side: EncDecBaseConfig) -> None:
        self.fc1 = Linear(side.embed_dim, side.ffn_embed_dim)
        self.fc2 = LastLinear(side.ffn_embed_dim, side.embed_dim)
        self.final_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)

    def forward(
        self, x: Tensor, bias: Any, packing: Any, *rest: Any, search: LayerCache | None = None
    ) -> Any:
        """A search comes through here too, so that a sharded layer is gathered for it."""
        if search is not None:
            return self._search_step(x, search)
        compute: Any = type(self)._compute
        if packing.shape == self.compiled_shape and self.training and packing.places is None:
            compute = compiled(compute)
        return compute(self, x, bias, packing, *rest)

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _search_step(self, x: Tensor, cache: LayerCache) -> Tensor:
        raise NotImplementedError

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.normalize_before else x

    def _leave(self, x: Tensor, update: Tensor, norm: nn.Module, is_last: bool = False) -> Tensor:
        # After a norm there would be something to save anyway.
        x = self.dropout_module(update, x, is_last and self.normalize_before)
        return x if self.normalize_before else norm(x)

    def _self_attend(
        self, x: Tensor, bias: Tensor, packing: Packing, cache: Cache | None = None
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
        if self.activation_dropout_module.p:
            hidden = self.activation_dropout_module(hidden)
        update = self.fc2(hidden)
        return self._leave(x, update, self.final_layer_norm, is_last=True)


class EncoderLayer(_Layer):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg, cfg.encoder, "TransformerEncoderLayerBase")
        self._add_feed_forward(cfg, cfg.encoder)

    def _compute(self, x: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        return self._feed_forward(self._self_attend(x, bias, packing))

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        for copy in FAST_PATH_COPIES:
            state_dict.pop(f"{name}.{copy}", None)


@quick_children("encoder_attn", "encoder_attn_layer_norm")
class DecoderLayer(_Layer):
    def __init__(self, cfg: TransformerConfig) -> None:
        side = cfg.decoder
        super().__init__(cfg, side, "TransformerDecoderLayerBase")
        self.encoder_attn = Attention(
            side.embed_dim, cfg.encoder.embed_dim, side.attention_heads, cfg.attention_dropout
        )
        self.encoder_attn_layer_norm = LayerNorm(side.embed_dim, export=cfg.export)
        self._add_feed_forward(cfg, side)

    def _compute(
        self,
        x: Tensor,
        bias: Tensor,
        packing: Packing,
        source: Tensor,
        source_bias: Tensor,
        source_packing: Packing,
        cache: Cache | None,
        need_attn: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The new states and, if asked for, the heads' mean attention: (batch, length, source)."""
        x = self._self_attend(x, bias, packing, cache)

        if cache is not None and "encoder" in cache:
            keys, values = cache["encoder"]
        else:
            keys, values = self.encoder_attn.project(source, "kv", source_packing)
            if cache is not None:  # contiguous once, and not for each token
                keys, values = cache["encoder"] = keys.contiguous(), values.contiguous()
        normed = self._enter(x, self.encoder_attn_layer_norm)
        (queries,) = self.encoder_attn.project(normed, "q", packing)
        weights = attention_weights(queries, keys, source_bias).mean(dim=1) if need_attn else None
        update = self.encoder_attn(queries, keys, values, source_bias, packing)
        x = self._leave(x, update, self.encoder_attn_layer_norm)

        return self._feed_forward(x), weights

    def _search_step(self, x: Tensor, cache: LayerCache) -> Tensor:
        """The newest token of each beam, (batch, beams, embed_dim), without dropout."""

        def feed_forward(normed: Tensor) -> Tensor:
            activate = torch.relu_ if self.activation_fn is F.relu else self.activation_fn
            return cache.project(self.fc2, activate(cache.project(self.fc1, normed)))

        for norm, update in (
            (self.self_attn_layer_norm, partial(cache.attend_to_self, self.self_attn)),
            (self.encoder_attn_layer_norm, partial(cache.attend_to_source, self.encoder_attn)),
            (self.final_layer_norm, feed_forward),
        ):
            x = update(norm(x)).add_(x) if self.normalize_before else norm(update(x).add_(x))
        return x
