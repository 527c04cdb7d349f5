"""Reads a model of transformers. Its ids and language tokens are those that its tokenizer uses."""

import functools
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.foreign_files import ADAPTER_CONFIG, adapter_advice, lfs_pointer
from fsdp_mt.interop.framing import SPECIALS, SUBWORD_FILE
from fsdp_mt.interop.hf.hf_files import find_file
from fsdp_mt.interop.hf.hf_languages import ExportedLanguages, HfLanguages
from fsdp_mt.interop.hf.hf_layout import from_hf_config, from_hf_weights
from fsdp_mt.interop.hf.hf_subwords import subwords_of
from fsdp_mt.interop.hf.nllb_codes import missing_options
from fsdp_mt.interop.pretrained_model import PretrainedModel, name_rows

logger = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", "vocab.json", SUBWORD_FILE)


class HfModel:
    """A folder or a name on the hub. No code that comes with it is run."""

    def __init__(self, source: str) -> None:
        self._source = source
        if find_file(source, ADAPTER_CONFIG):
            raise CheckpointError(adapter_advice(source))
        config = self._load(transformers.AutoConfig)
        self._config = config.to_dict()
        self._options = from_hf_config(self._config)
        if Path(source).is_dir() and not any(Path(source, x).exists() for x in _VOCABULARIES):
            raise CheckpointError(
                f"{source} has no tokenizer. Add the model's own with `tokenizer.save_pretrained`."
            )
        # The length limit and the search aren't imported, so their values mustn't matter.
        load = functools.partial(
            self._load, transformers.AutoTokenizer, model_max_length=sys.maxsize
        )
        self._tokenizer = load()
        if options := missing_options(self._tokenizer, source, config.transformers_version):
            self._tokenizer = load(**options)
        is_exported = "fsdp_mt" in self._tokenizer.init_kwargs
        self.is_general = is_exported and not hasattr(type(self._tokenizer), "src_lang")
        self.languages = (
            ExportedLanguages(self._tokenizer)
            if self.is_general
            else HfLanguages(self._tokenizer, self._config, source)
        )
        # Or, for a model with only .bin weights, it would ask the hub to convert them, and fetch
        # that copy as well. No argument turns this off.
        os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
        self._model, report = self._load(
            transformers.AutoModelForSeq2SeqLM,
            dtype=torch.float32,
            generation_config=transformers.GenerationConfig(),
            output_loading_info=True,
        )
        if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
            raise CheckpointError(f"{source} lacks {len(missing)} weights, such as {missing[0]}.")

    def _load(self, auto: Any, **options: Any) -> Any:
        try:
            return auto.from_pretrained(self._source, trust_remote_code=False, **options)
        except Exception as error:  # each file's reader has errors of its own
            reason = " ".join(str(error).split()) or type(error).__name__
            lines = [f"transformers can't load {self._source}: {reason}", *_damage(self._source)]
            if auto is transformers.AutoTokenizer:
                lines += _gaps(Path(self._source))
            raise CheckpointError("\n".join(lines)) from error

    def published(self) -> PretrainedModel:
        symbols, subwords = self._symbols(), subwords_of(self._tokenizer, self._source)
        return PretrainedModel(
            options=self._options,
            weights=from_hf_weights(self._model.state_dict(), self._config),
            source_symbols=symbols,
            target_symbols=symbols,
            subword_model=subwords.model if subwords else None,
            settings=self.languages.settings,
            directions=self.languages.directions,
            hf_tokenizer=None if self.is_general else type(self._tokenizer).__name__,
        )

    def logits(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self._model(input_ids=source, decoder_input_ids=target).logits

    def _symbols(self) -> list[str]:
        by_row = dict(self._text_symbols()) | self.languages.symbols
        if tuple(map(by_row.get, range(len(SPECIALS)))) != SPECIALS:
            raise CheckpointError(
                f"The vocabulary of {self._source} doesn't start with {', '.join(SPECIALS)}, as "
                "fairseq's must."
            )
        symbols = [by_row.get(row) for row in range(self._config["vocab_size"])]
        # Where it finds no files, transformers makes a tokenizer of only the special tokens.
        if (unnamed := symbols.count(None)) > len(symbols) / 4:
            raise CheckpointError(
                f"The tokenizer of {self._source} has no token for {unnamed:,} of the model's "
                f"{len(symbols):,} rows. Save the model with its own tokenizer."
            )
        return name_rows(symbols)

    def _text_symbols(self) -> Iterator[tuple[int, str]]:
        tokenizer, rows = self._tokenizer, self._config["vocab_size"]
        languages, added = self.languages.spellings, tokenizer.added_tokens_decoder.values()
        special = {*languages, *tokenizer.all_special_tokens}
        special |= {token.content for token in added if token.special}
        if words := sorted({token.content for token in added} - special):
            logger.warning(
                "%d tokens, such as %r, were added to the tokenizer. They keep their rows, but "
                "text is split by its sentencepiece model alone.",
                *(len(words), words[0]),
            )
        for symbol, row in getattr(tokenizer, "encoder", {}).items():  # which nothing has checked
            if not isinstance(row, int) and symbol not in special:
                raise CheckpointError(
                    f"The vocab.json of {self._source} gives {symbol!r} the id {row!r}, which is "
                    "not an integer. Fetch it again."
                )
        for symbol, row in tokenizer.get_vocab().items():
            if row >= rows and symbol not in special:
                raise CheckpointError(
                    f"The tokenizer of {self._source} gives {symbol!r} the id {row:,}, and the "
                    f"model has {rows:,} rows. Save the model with its own tokenizer."
                )
            if symbol not in languages:
                yield row, symbol


def _damage(source: str) -> Iterator[str]:
    """A sentence on each file that is at fault, as transformers' errors often name none."""
    for path in sorted(filter(Path.is_file, Path(source).glob("*"))):
        if pointer := lfs_pointer(path):
            yield pointer
        elif path.suffix == ".json":
            try:
                json.loads(path.read_text(encoding="utf-8"))
            except ValueError as error:
                yield f"{path} is not valid JSON: {error}."


def _gaps(folder: Path) -> Iterator[str]:
    """A sentence on each file that the tokenizer may lack, of which transformers says nothing."""
    if folder.is_dir():
        is_whole = (folder / "tokenizer.json").exists()
        for name in ("tokenizer_config.json", *(() if is_whole else _VOCABULARIES[1:])):
            if not (folder / name).exists():
                yield f"{folder} has no {name}. If the model came with one, add it."
