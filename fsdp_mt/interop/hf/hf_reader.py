"""Reads a model of transformers. Its ids and language tokens are those that its tokenizer uses."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.framing import SPECIALS
from fsdp_mt.interop.hf.hf_files import load_model, load_tokenizer
from fsdp_mt.interop.hf.hf_languages import ExportedLanguages, HfLanguages
from fsdp_mt.interop.hf.hf_layout import from_hf_config, from_hf_weights
from fsdp_mt.interop.hf.hf_subwords import subwords_of
from fsdp_mt.interop.hf.nllb_codes import missing_options
from fsdp_mt.interop.pretrained_model import Original, PretrainedModel, name_rows

logger = logging.getLogger(__name__)


class HfModel(Original):
    """M2M-100, NLLB or mBART, as a folder or a name on the hub."""

    def __init__(self, source: str, config: Any) -> None:
        self._source, self._config = source, config.to_dict()
        self._options = from_hf_config(self._config)
        self._tokenizer = load_tokenizer(source)
        if options := missing_options(self._tokenizer, source, config.transformers_version):
            self._tokenizer = load_tokenizer(source, **options)
        is_exported = "fsdp_mt" in self._tokenizer.init_kwargs
        self.is_general = is_exported and not hasattr(type(self._tokenizer), "src_lang")
        self.languages = (
            ExportedLanguages(self._tokenizer)
            if self.is_general
            else HfLanguages(self._tokenizer, self._config, source)
        )
        self._model = load_model(source)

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

    def encode(self, text: str, language: str) -> list[int]:
        return self.languages.encode(text, language)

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
