"""A folder for transformers in OPUS-MT's layout. An imported model gets its own ids back."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.interop.framing import BOS, EOS, PAD, UNK
from fsdp_mt.interop.hf.hf_files import load_tokenizer
from fsdp_mt.interop.hf.hf_vocabulary import write_json
from fsdp_mt.interop.hf.hf_writer import INSTRUCTIONS, batching_steps, tokenizer_failure
from fsdp_mt.interop.marian import marian_layout
from fsdp_mt.interop.model_writer import BEAM, ModelWriter, Sample
from fsdp_mt.interop.trained_model import TrainedModel


class MarianWriter(ModelWriter):
    def __init__(self, model: TrainedModel, with_src_lang: bool = False) -> None:
        super().__init__(model)
        self._wants_src_lang, self._names_target = with_src_lang, bool(model.framing.before)
        self._sides = _vocabularies(model)  # in our spelling, by their ids
        self._is_joint = self._sides[0] == self._sides[1]

    def obstacles(self) -> Iterator[str]:
        model, (before, after, start) = self.source, self.source.framing
        yield from marian_layout.obstacles(model.options)
        yield from model.fairseq_only_parts()
        if not model.subwords or model.source_symbols != model.target_symbols:
            yield "Marian's tokenizer needs a sentencepiece model and a joint dictionary."
        is_usual = after == [EOS] and start in ([PAD], [EOS])
        if not is_usual or any("{target}" not in token for token in before):
            yield "Marian's only language token is the target's, at the start of the source."

    def warnings(self) -> Iterator[str]:
        if self._wants_src_lang:
            yield "--with-src-lang changes nothing, as Marian has no token for the source language."

    def write(self, folder: Path) -> None:
        model, target = self.source, self._sides[1]
        ids: dict[str, Any] = {
            "pad_token_id": target.index(PAD),
            "eos_token_id": target.index(EOS),
            "forced_eos_token_id": target.index(EOS),
            "decoder_start_token_id": target.index(model.framing.start[0]),
        }
        config = marian_layout.to_config(model.options, list(map(len, self._sides)), self._is_joint)
        transformers.AutoConfig.for_model(**config, **ids, dtype="float32").save_pretrained(folder)
        hidden = [PAD, *(model.source_symbols[number] for number in model.tags.values())]
        transformers.GenerationConfig(
            **ids,
            num_beams=BEAM,
            early_stopping=True,
            min_length=2,  # with the decoder's first input
            max_length=model.options["max_target_positions"],
            bad_words_ids=[[target.index(symbol)] for symbol in hidden],
        ).save_pretrained(folder)
        weights = marian_layout.to_file(model.weights, config, list(map(self._rows, self._sides)))
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which was private
        self._write_tokenizer(folder)

    def _rows(self, symbols: Sequence[str]) -> Tensor:
        ids = {symbol: number for number, symbol in enumerate(self.source.source_symbols)}
        return torch.tensor([ids[symbol] for symbol in symbols])

    def _write_tokenizer(self, folder: Path) -> None:
        model = self.source
        assert model.subwords
        (folder / "source.spm").write_bytes(model.subwords.model)
        (folder / "target.spm").write_bytes(model.subwords.target.model)
        spelling = {token: f">>{code}<<" for code, token in model.language_tokens.items()}
        names = ["vocab.json", *["target_vocab.json"] * (not self._is_joint)]
        for name, symbols in zip(names, self._sides, strict=False):
            write_json(folder / name, {spelling.get(x, x): n for n, x in enumerate(symbols)})
        sources, targets = ("+".join(dict.fromkeys(x)) for x in zip(*model.pairs, strict=True))
        config = {
            "tokenizer_class": "MarianTokenizer",
            "source_lang": sources,
            "target_lang": targets,
            "separate_vocabs": not self._is_joint,
            "model_max_length": model.options["max_source_positions"],
            "clean_up_tokenization_spaces": False,
        }
        write_json(folder / "tokenizer_config.json", config)

    @property
    def _tags(self) -> dict[str, int]:
        symbols = self.source.source_symbols
        return {name: self._sides[0].index(symbols[n]) for name, n in self.source.tags.items()}

    def instructions(self) -> str:
        model = self.source
        texts = '[f">>{target}<< {line}" for line in lines]' if self._names_target else "lines"
        steps = batching_steps(texts, self._tags, place=int(self._names_target))
        return INSTRUCTIONS.format(
            **model.pairs[0]._asdict(),
            pairs=model.trained_on,
            beam=BEAM,
            steps="\n    ".join([*steps, "found = model.generate(**batch, num_beams=beam)"]),
            tag=", tag=None" if model.tags else "",
            notes=f"\n{model.note_on_tags}" if model.tags else "",
        )

    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[Tensor]:
        transformers.logging.disable_progress_bar()
        tokenizer = load_tokenizer(str(folder))
        exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        rows = self._rows(self._sides[1])
        for sample in samples:
            source, target = map(self._ids, (sample.source, sample.target), self._sides)
            if (found := self._encode(tokenizer, sample.text, sample.pair, sample.tag)) != source:
                raise tokenizer_failure(repr(sample.text), found, source)
            target[0] = exported.config.decoder_start_token_id
            logits = exported(torch.tensor([source]), decoder_input_ids=torch.tensor([target]))
            # Without the symbols that only fairseq needs.
            yield logits.logits[0].log_softmax(-1) - sample.log_probs[:, rows].log_softmax(-1)

    def _ids(self, ours: Sequence[int], side: list[str]) -> list[int]:
        symbols = (self.source.source_symbols[number] for number in ours)
        return [side.index(symbol if symbol in side else UNK) for symbol in symbols]

    def _encode(self, tokenizer: Any, text: str, pair: Pair, tag: str | None) -> list[int]:
        """As the README does it."""
        ids = tokenizer(f">>{pair.target}<< {text}" if self._names_target else text)["input_ids"]
        if tag:
            ids.insert(self._names_target, self._tags[tag])
        return ids


def _vocabularies(model: TrainedModel) -> list[list[str]]:
    """The source's and the target's. Symbols that came after the import stand before <pad>."""
    stored = model.task_state.get("hf_symbols") or [[EOS, UNK, PAD]] * 2
    targets = {pair.target for pair in model.pairs if model.framing.before}
    unused = {BOS, *(token for code, token in model.language_tokens.items() if code not in targets)}
    present, old = set(model.source_symbols), list(dict.fromkeys(itertools.chain(*stored)))
    known = unused.union(old)
    new = [symbol for symbol in model.source_symbols if symbol not in known]
    # The tokenizer has one id for each of these, so it would misread one side if they differed.
    do_agree = all(stored[0].index(x) == stored[1].index(x) for x in (PAD, EOS, UNK))
    if model.subwords and do_agree and not new and present.issuperset(old):
        sides = zip(stored, (model.subwords, model.subwords.target), strict=True)
        if all(present.intersection(each.pieces()) <= set(own) for own, each in sides):
            return stored
    kept = [symbol for symbol in old if symbol in present]  # two vocabularies become one
    if stored[0][-1] != PAD:
        return [[*kept, *new]] * 2
    # CTranslate2's own converter takes the last row for that of <pad>.
    return [[*(symbol for symbol in kept if symbol != PAD), *new, PAD]] * 2
