"""`fsdp_transformer`: fairseq's Transformer, its flags and parameter names, on our own layers."""

import argparse
import operator
from typing import Any

from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig, TransformerModel, TransformerModelBase
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from fairseq_plugins.adapters.config_adapter import add_choice
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.models.attached import attached
from fairseq_plugins.models.stacks import Decoder, Encoder
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.errors import OptionError
from fsdp_mt.modules import QuickModes
from fsdp_mt.nn.embedding import Embedding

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


@register_model("fsdp_transformer")
class FsdpTransformer(QuickModes, TransformerModelBase):
    """Under FSDP each layer is a unit, and the root owns the embeddings."""

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        TransformerModel.add_args(parser)
        add_choice(parser, "--activation-fn", "swish")
        for name, text in MARIAN_OPTIONS.items():
            parser.add_argument(
                flag(name), action="store_true", default=argparse.SUPPRESS, help=text
            )
        for name in _ON_BY_DEFAULT:
            parser.add_argument(
                f"--no-{name}",
                dest=name.replace("-", "_"),
                action="store_false",
                default=argparse.SUPPRESS,
                help=f"undo the architecture's --{name}",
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
    def build_encoder(
        cls, cfg: TransformerConfig, src_dict: Any, embed_tokens: nn.Embedding
    ) -> Encoder:
        return Encoder(cfg, src_dict, embed_tokens)

    @classmethod
    def build_decoder(
        cls, cfg: TransformerConfig, tgt_dict: Any, embed_tokens: nn.Embedding
    ) -> Decoder:
        return Decoder(cfg, tgt_dict, embed_tokens)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        features_only: bool = False,
        stays_packed: bool = False,
        **ignored: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits, or else the decoder's last states: (batch, length, width).

        If the trainer has packed these tokens, what comes out for their padding means nothing.

        Args:
            stays_packed: leave the result of such tokens as it was computed: (tokens, width).
        """
        batch = attached(src_tokens, prev_output_tokens)
        x, extra = self.features(src_tokens, prev_output_tokens, batch)
        if batch is not None and not stays_packed:
            x = batch.unpack(x)
        return x if features_only else self.decoder.output_layer(x), extra

    def features(
        self, source: Tensor, target: Tensor, batch: PackedBatch | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """The two stacks. A pipeline takes this method's place."""
        encoded = self.encoder(source, batch=batch)
        return self.decoder.extract_features(target, encoded, batch=batch)

    @property
    def can_stay_packed(self) -> bool:
        """False if a subclass has a forward pass of its own, which expects padded states."""
        return type(self).forward is FsdpTransformer.forward


def _check(cfg: TransformerConfig, task: Any) -> None:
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
    if getattr(cfg, "marian_positions", False) and (
        cfg.encoder.learned_pos or cfg.decoder.learned_pos or cfg.no_token_positional_embeddings
    ):
        problems.append("--marian-positions needs sinusoidal positions on both sides. Drop it.")
    replaces_start = getattr(getattr(task, "args", None), "lang_tok_replacing_bos_eos", False)
    if getattr(cfg, "starts_from_pad", False) and replaces_start:
        problems.append(
            "--starts-from-pad would hide the language token that --lang-tok-replacing-bos-eos "
            "puts first. Drop one of them."
        )
    if problems:
        raise OptionError("\n".join(problems))
