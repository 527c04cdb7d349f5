"""A folder for CTranslate2, built from its own specification classes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from ctranslate2 import specs
from torch import Tensor

from fsdp_mt.corpus.subwords import target_file
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.interop.ctranslate2.ct2_manifest import Ct2Manifest
from fsdp_mt.interop.framing import EOS, PAD, SPECIALS, SUBWORD_FILE
from fsdp_mt.interop.model_writer import BEAM, ModelWriter, Sample, as_code
from fsdp_mt.interop.trained_model import TrainedModel

_ACTIVATIONS = {
    "relu": specs.Activation.RELU,
    "gelu": specs.Activation.GELU,
    "gelu_accurate": specs.Activation.GELUTanh,
    "gelu_fast": specs.Activation.GELUTanh,
    "swish": specs.Activation.SWISH,
    "tanh": specs.Activation.Tanh,
}
_INT8_TOLERANCE = 0.25  # in the mean log-probability: no rounding, but a wrong layout, is above it
_INT8_CAVEAT = (
    "On an AMD CPU without VNNI, CTranslate2's default 8-bit kernels overflow and lose accuracy.\n"
    "Set CT2_USE_MKL=1 there.\n"
)

_INSTRUCTIONS = """\
# A translation model for CTranslate2

It was trained on {pairs}. `fsdp-mt translate` takes this folder as its MODEL.
From this folder, with CTranslate2 4:

```python
{imports}

translator = ctranslate2.Translator(".")
{subwords}

def translate(lines, source="{source}", target="{target}", beam={beam}{tag}):
    {tagging}batch = [[{framed}] for line in lines]
    search = {{"beam_size": beam, "max_decoding_length": {longest}{suppressed}}}
    found = translator.translate_batch(batch, {options})
    return [{join}(each.hypotheses[0]{text}) for each in found]
```

{notes}"""

_JOIN = """\
target_subwords = sentencepiece.SentencePieceProcessor("{file}")


def join(pieces):
    return target_subwords.decode(pieces).replace("\\u2581", " ").strip()
"""


class Ct2Writer(ModelWriter):
    def __init__(self, model: TrainedModel, int8: bool) -> None:
        super().__init__(model)
        self._int8 = int8
        self.caveat = _INT8_CAVEAT if int8 else ""
        # Any other first input depends on the direction, and so must come with each request.
        self._given = int(model.framing.has_fixed_start)

    def obstacles(self) -> Iterator[str]:
        yield from self.source.fairseq_only_parts()
        if self.source.options["activation_fn"] not in _ACTIVATIONS:
            yield f"CTranslate2 has no activation like {self.source.options['activation_fn']}."

    def write(self, folder: Path) -> None:
        model = self.source
        spec = specs.TransformerSpec(
            self._stack("encoder", specs.TransformerEncoderSpec),
            self._stack("decoder", specs.TransformerDecoderSpec),
        )
        spec.encoder.embeddings[0].weight = model.weights["encoder.embed_tokens.weight"]
        spec.decoder.embeddings.weight = model.weights["decoder.embed_tokens.weight"]
        spec.decoder.projection.weight = model.weights["decoder.output_projection.weight"]
        if model.options["output_bias"]:
            spec.decoder.projection.bias = model.weights["decoder.output_projection.bias"]
        spec.register_source_vocabulary(model.source_symbols)
        spec.register_target_vocabulary(model.target_symbols)
        spec.config.decoder_start_token = model.framing.start[0] if self._given else None
        spec.validate()
        spec.optimize("int8" if self._int8 else None)  # which scales the model's weights in place
        spec.save(str(folder))
        if model.subwords:
            model.subwords.save(folder / SUBWORD_FILE)
        Ct2Manifest(
            languages=list(model.language_tokens),
            pairs=model.pairs,
            tags=list(model.tags),
            framing=model.framing,
            source_positions=len(model.positions["encoder"]),
            target_positions=len(model.positions["decoder"]),
            has_subwords=model.subwords is not None,
        ).write(folder)

    def _stack(self, side: str, spec_class: Any) -> Any:
        options = self.source.options
        has_final_norm = f"{side}.layer_norm.weight" in self.source.weights
        stack = spec_class(
            options[f"{side}_layers"],
            options[f"{side}_attention_heads"],
            pre_norm=bool(options[f"{side}_normalize_before"]),
            no_final_norm=not has_final_norm,
            activation=_ACTIVATIONS[options["activation_fn"]],
            layernorm_embedding=bool(options["layernorm_embedding"]),
        )
        stack.scale_embeddings = not options["no_scale_embedding"]
        stack.position_encodings.encodings = self.source.positions[side]
        for name in ("layernorm_embedding", "layer_norm"):
            if hasattr(stack, name):
                self._fill_norm(getattr(stack, name), f"{side}.{name}")
        for number, layer in enumerate(stack.layer):
            name = f"{side}.layers.{number}"
            self._fill_attention(layer.self_attention, f"{name}.self_attn", ("q", "k", "v"))
            if side == "decoder":
                self._fill_attention(layer.attention, f"{name}.encoder_attn", ("q",), ("k", "v"))
            self._fill_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
            self._fill_linear(layer.ffn.linear_0, f"{name}.fc1")
            self._fill_linear(layer.ffn.linear_1, f"{name}.fc2")
        return stack

    def _fill_attention(self, spec: Any, name: str, *fused: tuple[str, ...]) -> None:
        self._fill_norm(spec.layer_norm, f"{name}_layer_norm")
        for linear, parts in zip(spec.linear, [*fused, ("out",)], strict=True):
            self._fill_linear(linear, *(f"{name}.{part}_proj" for part in parts))

    def _fill_linear(self, spec: Any, *names: str) -> None:
        for kind in ("weight", "bias"):
            first, *more = (self.source.weights[f"{name}.{kind}"] for name in names)
            setattr(spec, kind, torch.cat([first, *more]) if more else first)

    def _fill_norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = (self.source.weights[f"{name}.{x}"] for x in ("weight", "bias"))

    def instructions(self) -> str:
        model, framing = self.source, self.source.framing
        fields = {"imports": "import ctranslate2", "subwords": "", "join": '" ".join'}
        pieces, options, text = "*line.split()", "**search", ""
        if model.subwords:
            pieces, fields["join"] = "*subwords.encode(line, out_type=str)", "subwords.decode"
            fields["imports"] += "\nimport sentencepiece"
            fields["subwords"] = (
                f'subwords = sentencepiece.SentencePieceProcessor("{SUBWORD_FILE}")\n'
            )
        if model.subwords and model.subwords.target_model:
            fields["join"] = "join"
            fields["subwords"] += _JOIN.format(file=target_file(Path(SUBWORD_FILE)))
        fields |= {"tag": "", "tagging": ""}
        suppressed = [f'["{PAD}"]'] if framing.start[0] == PAD else []  # it has a likely logit
        if model.tags:
            tags = json.dumps({name: [tag_symbol(name)] for name in model.tags}, ensure_ascii=False)
            fields["tag"], fields["tagging"] = ", tag=None", f"tags = {tags}\n    "
            suppressed.append("*tags.values()")
            pieces = f"*(tags[tag] if tag else []), {pieces}"
        if prefix := framing.start[self._given :]:
            options = f"[[{', '.join(map(as_code, prefix))}]] * len(lines), {options}"
        if forced := framing.start[1:]:
            text = f"[{len(forced)}:]"
        return _INSTRUCTIONS.format(
            **fields,
            **model.pairs[0]._asdict(),
            pairs=model.trained_on,
            beam=BEAM,
            longest=len(model.positions["decoder"]) - 1,
            framed=", ".join([*map(as_code, framing.before), pieces, *map(as_code, framing.after)]),
            options=options,
            text=text,
            suppressed=f', "suppress_sequences": [{", ".join(suppressed)}]' if suppressed else "",
            notes="\n".join(filter(None, (model.note_on_tags, self.caveat))),
        )

    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Of the translation's own tokens, as CTranslate2 tells no others."""
        model, translator = self.source, ctranslate2.Translator(str(folder))
        for sample in samples:
            framing = model.framing.of(sample.pair)
            tag = [tag_symbol(sample.tag)] if sample.tag else []
            text = [*framing.before, *tag, *model.split(sample.text), *framing.after]
            target = [model.target_symbols[number] for number in sample.target[self._given :]]
            (found,) = translator.score_batch([text], [target])
            chosen = torch.tensor([*sample.target[1:], SPECIALS.index(EOS)])
            yield torch.tensor(found.log_probs) - sample.log_probs.gather(1, chosen[:, None])[:, 0]

    def accepts(self, errors: Tensor) -> bool:
        return bool(errors.mean() <= _INT8_TOLERANCE) if self._int8 else super().accepts(errors)
