"""A folder for transformers: an M2M100 or mBART model, its tokenizer and its search."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from fsdp_mt.errors import ExportError
from fsdp_mt.interop.hf import hf_layout
from fsdp_mt.interop.hf.hf_vocabulary import HfVocabulary
from fsdp_mt.interop.model_writer import BEAM, ModelWriter, Sample, as_code
from fsdp_mt.interop.trained_model import BOS, EOS, PAD, SPECIALS, TrainedModel

_START_OPTIONS = ("decoder_start_token_id", "forced_bos_token_id")

_INSTRUCTIONS = """\
# A translation model for transformers

It was trained on {pairs}. From this folder, with transformers 5:

```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")


def translate(lines, source="{source}", target="{target}", beam={beam}):
    {steps}
    return tokenizer.batch_decode(found, skip_special_tokens=True)
```
"""


class HfWriter(ModelWriter):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__(model)
        self._vocabulary = HfVocabulary(model)

    def obstacles(self) -> Iterator[str]:
        yield from hf_layout.obstacles(self.source.options)
        yield from self.source.fairseq_only_parts()
        if self.source.options["no_decoder_final_norm"]:
            yield "It has --no-decoder-final-norm, and M2M100 and mBART always have that norm."
        yield from self._vocabulary.obstacles()

    def write(self, folder: Path) -> None:
        model, search = self.source, self._search()
        config = hf_layout.to_hf_config(model.options, len(model.target_symbols))
        start = search.get("decoder_start_token_id")
        transformers.AutoConfig.for_model(
            **config, decoder_start_token_id=start, dtype="float32"
        ).save_pretrained(folder)
        transformers.GenerationConfig(**search).save_pretrained(folder)
        weights = hf_layout.to_hf_file(model.weights, config)
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which was private
        self._vocabulary.write(folder)

    def _search(self) -> dict[str, Any]:
        """That of `fsdp-mt translate`, with the first tokens that all trained directions share."""
        bos, pad, eos = map(SPECIALS.index, (BOS, PAD, EOS))
        search: dict[str, Any] = {
            **{"bos_token_id": bos, "pad_token_id": pad, "eos_token_id": eos},
            "num_beams": BEAM,
            "early_stopping": True,
            "min_length": 2,  # both with the decoder's first input
            "max_length": self.source.options["max_target_positions"],
            "forced_eos_token_id": eos,
            "suppress_tokens": [pad],
        }
        starts = [self._vocabulary.framing.of(pair).start for pair in self.source.pairs]
        for name, symbols in zip(_START_OPTIONS, zip(*starts, strict=True), strict=False):
            if len(set(symbols)) == 1:
                search[name] = self._vocabulary.symbols.index(symbols[0])
        return search

    def instructions(self) -> str:
        vocabulary, steps = self._vocabulary, []
        texts, options = "lines", "num_beams=beam"
        if vocabulary.has_src_lang:
            steps.append("tokenizer.src_lang = source")
        elif vocabulary.source_token:
            tokens = f"[{as_code(vocabulary.source_token)}] * len(lines)"
            texts = f"{tokens}, lines" if vocabulary.takes_token_first else f"lines, {tokens}"
        steps.append(f'batch = tokenizer({texts}, padding=True, return_tensors="pt")')
        for name, symbol in zip(_START_OPTIONS, vocabulary.framing.start, strict=False):
            if symbol != EOS:
                steps.append(f"language = tokenizer.convert_tokens_to_ids({as_code(symbol)})")
                options += f", {name}=language"
        steps.append(f"found = model.generate(**batch, {options})")
        return _INSTRUCTIONS.format(
            **self.source.pairs[0]._asdict(),
            pairs=self.source.trained_on,
            beam=BEAM,
            steps="\n    ".join(steps),
        )

    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[Tensor]:
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        for sample in samples:
            tokens = self._vocabulary.encode(tokenizer, sample.text, sample.pair)
            if not self._vocabulary.are_alike(tokens, sample.source):
                raise ExportError(
                    f"Nothing was written, as the tokenizer failed its check: {sample.text!r} gets "
                    f"the ids {tokens}, and from the source model {sample.source}."
                )
            source, target = torch.tensor([sample.source]), torch.tensor([sample.target])
            logits = exported(input_ids=source, decoder_input_ids=target).logits
            yield logits[0].log_softmax(-1) - sample.log_probs
