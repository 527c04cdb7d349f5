"""Small random models in the layouts that OPUS-MT was published in, and stock fairseq as Marian.

This module must not import the plugin.
"""

import json
import random

import torch

from tests.support import published

# The tokenizer's names, and the languages that have a token.
LAYOUTS = {
    "bilingual": ("en", "de", ()),  # as opus-mt-en-de: </s> and <unk> first, and <pad> last
    "multilingual": ("eng", "gem", ("deu", "nld")),  # as opus-mt-en-gem
    "sorted": ("en", "de", ()),  # as the tc-big models: sorted symbols, with <s>, and ReLU
    "separate": ("en", "de", ()),  # a vocabulary for each side
    "finetuned": ("en", "de", ()),  # in transformers, which moves the row of <pad> from zero
}


def german(line):
    return line.replace("e", "ä").replace("th", "z")


def save(layout, folder):
    import transformers

    folder.mkdir()
    source_name, target_name, marked = LAYOUTS[layout]
    lines, is_separate = published.sentences(300), layout == "separate"
    sides = [
        published.train_subwords(folder / "source.spm", "unigram", lines, 100),
        published.train_subwords(folder / "target.spm", "unigram", map(german, lines), 100),
    ]
    if is_separate:
        size = max(map(len, sides))
        sides = [[*side, *(f"\u2581more{n}" for n in range(size - len(side)))] for side in sides]
    else:
        joint = sorted({*sides[0], *sides[1], *(f">>{code}<<" for code in marked)})
        sides = [random.Random(0).sample(joint, len(joint))]
    for name, side in zip(("vocab.json", "target_vocab.json"), sides, strict=False):
        symbols = ["</s>", "<unk>", *side]
        symbols = [*(sorted([*symbols, "<s>"]) if layout == "sorted" else symbols), "<pad>"]
        (folder / name).write_text(json.dumps({symbol: n for n, symbol in enumerate(symbols)}))
    names = {"source_lang": source_name, "target_lang": target_name}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(names | {"separate_vocabs": is_separate})
    )

    pad, eos = len(symbols) - 1, symbols.index("</s>")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.MarianConfig(
        vocab_size=len(symbols),
        d_model=16,
        max_position_embeddings=128,
        scale_embedding=True,
        activation_function="relu" if layout == "sorted" else "swish",
        share_encoder_decoder_embeddings=not is_separate,
        **{"pad_token_id": pad, "decoder_start_token_id": pad},
        **{"eos_token_id": eos, "forced_eos_token_id": eos},
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
    )
    model = published.randomize(transformers.MarianMTModel(config))
    with torch.no_grad():
        model.final_logits_bias.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_positions.weight.copy_(stack.embed_positions.create_weight())
            for layer in stack.layers:  # or the norms would leave little of the source
                layer.final_layer_norm.weight.sign_()
                layer.self_attn_layer_norm.weight.sign_()
            stack.embed_tokens.weight[pad] *= layout == "finetuned"
        model.final_logits_bias[0, pad] = 0
        for symbol in {"<unk>", "<s>", *(f">>{code}<<" for code in marked)} & {*symbols}:
            model.final_logits_bias[0, symbols.index(symbol)] = -10  # as training would leave them
    model.generation_config.bad_words_ids = [[pad]]
    model.save_pretrained(folder)
    return folder


class _Positions(torch.nn.Module):
    """transformers' own table, for padding on either side."""

    max_positions = 1024

    def __init__(self, width):
        from transformers.models.marian.modeling_marian import MarianSinusoidalPositionalEmbedding

        super().__init__()
        self.table = MarianSinusoidalPositionalEmbedding(self.max_positions, width).create_weight()

    def forward(self, tokens, **unused):
        return self.table[tokens.ne(1).cumsum(dim=1) - 1]


def make_marian(model):
    """Give a stock post-norm Transformer what Marian has beyond it."""
    decoder = model.decoder
    for stack in (model.encoder, decoder):
        stack.embed_positions = _Positions(decoder.embed_dim)
        for layer in stack.layers:
            layer.activation_fn = torch.nn.functional.silu
    decoder.output_projection.bias = torch.nn.Parameter(torch.zeros(len(decoder.dictionary)))
    own = torch.nn.Embedding.from_pretrained(decoder.embed_tokens.weight, padding_idx=1)
    own.weight, decoder.embed_tokens = decoder.embed_tokens.weight, own
    own.register_forward_pre_hook(lambda _, args: args[0].index_fill(1, torch.tensor([0]), 1))
