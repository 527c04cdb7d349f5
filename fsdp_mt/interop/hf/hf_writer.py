"""A folder for transformers: an M2M100 or mBART model, its tokenizer and its search."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.framing import BOS, EOS, PAD, SPECIALS
from fsdp_mt.interop.hf import hf_layout
from fsdp_mt.interop.hf.hf_vocabulary import HfVocabulary
from fsdp_mt.interop.model_writer import BEAM, ModelWriter, Sample, as_code
from fsdp_mt.interop.trained_model import TrainedModel

_START_OPTIONS = ("decoder_start_token_id", "forced_bos_token_id")

INSTRUCTIONS = """\
# A translation model for transformers

It was trained on {pairs}. From this folder, with transformers 5:

```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")


def translate(lines, source="{source}", target="{target}", beam={beam}{tag}):
    {steps}
    return tokenizer.batch_decode(found, skip_special_tokens=True)
```
{notes}"""


class HfWriter(ModelWriter):
    def __init__(self, model: TrainedModel, with_src_lang: bool = False) -> None:
        super().__init__(model)
        self._wants_src_lang = with_src_lang
        self._vocabulary = HfVocabulary(model, with_src_lang)

    def obstacles(self) -> Iterator[str]:
        yield from hf_layout.obstacles(self.source.options)
        yield from self.source.fairseq_only_parts()
        if self.source.options["no_decoder_final_norm"]:
            yield "It has --no-decoder-final-norm, and M2M100 and mBART always have that norm."
        yield from self._vocabulary.obstacles()

    def write(self, folder: Path) -> None:
        model, search = self.source, self._search()
        config = hf_layout.to_hf_config(model.options, len(self._vocabulary.symbols))
        start = search.get("decoder_start_token_id")
        transformers.AutoConfig.for_model(
            **config, decoder_start_token_id=start, dtype="float32"
        ).save_pretrained(folder)
        transformers.GenerationConfig(**search).save_pretrained(folder)
        weights = hf_layout.to_hf_file(self._weights(), config)
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which was private
        self._vocabulary.write(folder)

    def _weights(self) -> dict[str, Tensor]:
        """With a row for each of the tokenizer's ids. Spare ones get that of <pad>."""
        vocabulary, weights = self._vocabulary, self.source.weights
        if not vocabulary.spare_ids:
            return weights
        rows = torch.full([len(vocabulary.symbols)], SPECIALS.index(PAD))
        rows[vocabulary.ids] = torch.arange(len(vocabulary.ids))
        return weights | {name: weights[name][rows] for name in hf_layout.EMBEDDINGS}

    def _search(self) -> dict[str, Any]:
        """That of `fsdp-mt translate`, with the first tokens that all trained directions share."""
        bos, pad, eos = map(SPECIALS.index, (BOS, PAD, EOS))
        vocabulary = self._vocabulary
        search: dict[str, Any] = {
            **{"bos_token_id": bos, "pad_token_id": pad, "eos_token_id": eos},
            "num_beams": BEAM,
            "early_stopping": True,
            "min_length": 2,  # both with the decoder's first input
            "max_length": self.source.options["max_target_positions"],
            "forced_eos_token_id": eos,
            "suppress_tokens": [pad, *vocabulary.spare_ids, *vocabulary.tags.values()],
        }
        starts = [vocabulary.framing.of(vocabulary.named(pair)).start for pair in self.source.pairs]
        for name, symbols in zip(_START_OPTIONS, zip(*starts, strict=True), strict=False):
            if len(set(symbols)) == 1:
                search[name] = vocabulary.symbols.index(symbols[0])
        return search

    def _texts(self, token: str | None) -> str:
        """The arguments of the tokenizer's call, for a class that takes the token as a text."""
        if self._vocabulary.has_src_lang or not token:
            return "lines"
        tokens = f"[{as_code(token)}] * len(lines)"
        return f"{tokens}, lines" if self._vocabulary.takes_token_first else f"lines, {tokens}"

    def warnings(self) -> Iterator[str]:
        vocabulary, token = self._vocabulary, self._vocabulary.source_token
        if vocabulary.has_src_lang:
            for code, name in vocabulary.renamed.items():
                yield (
                    f"{code} is also a piece of text, so the exported tokenizer calls that "
                    f'language {name}. Use: tokenizer.src_lang = "{name}"'
                )
            if late := vocabulary.late_languages:
                name = vocabulary.renamed.get(late[0], late[0])
                yield (
                    f"mBART-50's tokenizer can't be loaded with src_lang set to {' or '.join(late)}"
                    f'. Set it afterwards: tokenizer.src_lang = "{name}"'
                )
        elif token:
            side = "source" if "{source}" in token else "target"
            call = self._texts(token.format(**self.source.pairs[0]._asdict()))
            remedy = (
                "Or export with --with-src-lang, for a tokenizer that takes src_lang instead."
                if vocabulary.can_have_src_lang
                else "None of transformers' tokenizers that have src_lang can express this model."
            )
            yield (
                f"src_lang and tgt_lang do nothing in the exported tokenizer. Give it the {side} "
                f"language's token as a text: tokenizer({call})\n{remedy}"
            )
        elif self._wants_src_lang:
            yield "--with-src-lang changes nothing, as this model's sources have no language token."

    def instructions(self) -> str:
        vocabulary, steps = self._vocabulary, []
        texts, options = self._texts(vocabulary.source_token), "num_beams=beam"
        if vocabulary.renamed:
            steps.append(f"names = {json.dumps(vocabulary.renamed, ensure_ascii=False)}")
            steps.append("source, target = names.get(source, source), names.get(target, target)")
        if vocabulary.has_src_lang:
            steps.append("tokenizer.src_lang = source")
        steps += batching_steps(texts, vocabulary.tags, len(vocabulary.framing.before))
        for name, symbol in zip(_START_OPTIONS, vocabulary.framing.start, strict=False):
            if symbol != EOS:
                steps.append(f"language = tokenizer.convert_tokens_to_ids({as_code(symbol)})")
                options += f", {name}=language"
        steps.append(f"found = model.generate(**batch, {options})")
        return INSTRUCTIONS.format(
            **self.source.pairs[0]._asdict(),
            pairs=self.source.trained_on,
            beam=BEAM,
            steps="\n    ".join(steps),
            tag=", tag=None" if vocabulary.tags else "",
            notes=f"\n{self.source.note_on_tags}" if vocabulary.tags else "",
        )

    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[Tensor]:
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._check_languages(folder, tokenizer)
        exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        vocabulary, ids = self._vocabulary, torch.tensor(self._vocabulary.ids)
        for sample in samples:
            source, target = ids[None, sample.source], ids[None, sample.target]
            tokens = vocabulary.encode(tokenizer, sample.text, sample.pair)
            if sample.tag:
                tokens.insert(len(vocabulary.framing.before), vocabulary.tags[sample.tag])
            if not vocabulary.are_alike(tokens, source[0].tolist()):
                raise tokenizer_failure(repr(sample.text), tokens, source[0].tolist())
            logits = exported(input_ids=source, decoder_input_ids=target).logits
            yield logits[0, :, ids].log_softmax(-1) - sample.log_probs

    def _check_languages(self, folder: Path, tokenizer: Any) -> None:
        """Each language's token, of which the samples have few, and both ways to set `src_lang`."""
        vocabulary = self._vocabulary
        ids = {symbol: number for number, symbol in enumerate(vocabulary.symbols)}

        def check(code: str, found: list[int]) -> None:
            before, after, _ = vocabulary.framing.of(vocabulary.named(Pair(code, code)))
            if found != (wanted := [ids[symbol] for symbol in before + after]):
                raise tokenizer_failure(f"an empty text in {code}", found, wanted)

        for code in self.source.language_tokens:
            check(code, vocabulary.encode(tokenizer, "", Pair(code, code)))
        if vocabulary.has_src_lang:
            code = max(self.source.language_tokens.keys() - vocabulary.late_languages)
            name = vocabulary.renamed.get(code, code)
            loaded = transformers.AutoTokenizer.from_pretrained(folder, src_lang=name)
            check(code, loaded("")["input_ids"])


def batching_steps(texts: str, tags: dict[str, int], place: int) -> list[str]:
    """For a README. A tag goes in as an id, because not every class would find it in a text."""
    if not tags:
        return [f'batch = tokenizer({texts}, padding=True, return_tensors="pt")']
    return [
        f"tags = {json.dumps(tags, ensure_ascii=False)}",
        f'rows = tokenizer({texts})["input_ids"]',
        "if tag:",
        "    for row in rows:",
        f"        row.insert({place}, tags[tag])",
        'batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")',
    ]


def tokenizer_failure(text: str, found: list[int], wanted: list[int]) -> ExportError:
    return ExportError(
        f"Nothing was written, as the tokenizer failed its check: {text} gets the ids {found}, and "
        f"from the source model {wanted}."
    )
