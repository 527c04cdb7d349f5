"""Reads a model of transformers. Its ids and language tokens are those that its tokenizer uses."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.hf_layout import from_hf_config, from_hf_weights
from fsdp_mt.interop.hf_subwords import subwords_of
from fsdp_mt.interop.published import Published, name_rows

logger = logging.getLogger(__name__)

_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
_EOS = _SPECIALS.index("</s>")
_LANGUAGE_TOKEN = re.compile(r"__(\w+)__|\[(\w+)\]|([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")


class HfModel:
    """A folder or a name on the hub. No code that comes with it is run."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._config = self._load(transformers.AutoConfig).to_dict()
        self._options = from_hf_config(self._config)
        self._tokenizer = self._load(transformers.AutoTokenizer)
        self._languages = self._find_languages()
        self._model, report = self._load(
            transformers.AutoModelForSeq2SeqLM, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
            raise CheckpointError(f"{source} lacks {len(missing)} weights, such as {missing[0]}.")

    def _load(self, auto: Any, **options: Any) -> Any:
        try:
            return auto.from_pretrained(self._source, trust_remote_code=False, **options)
        except Exception as error:  # each file's reader has errors of its own
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(f"transformers can't load {self._source}: {reason}") from error

    def published(self) -> Published:
        is_mbart = self._config["model_type"] == "mbart"
        spelling = "[{}]" if is_mbart else "__{}__"
        tokens = {code: self._token(code) for code in self._languages}
        symbols = self._symbols({row: spelling.format(code) for code, row in tokens.items()})
        ends_with_token = self.encode("", next(iter(tokens)))[-1] != _EOS
        if ends_with_token and not is_mbart:
            raise CheckpointError(
                f"{self._source} puts the language's token after the text, which NLLB was not "
                "trained with. Set legacy_behaviour to false in its tokenizer_config.json."
            )
        settings = {
            "langs": sorted(tokens, key=tokens.__getitem__),
            "encoder_langtok": "src",
            "decoder_langtok": True,
            "lang_tok_style": "mbart" if is_mbart else "multilingual",
            "lang_tok_replacing_bos_eos": ends_with_token,
            "keep_source_eos": ends_with_token,
        }
        return Published(
            options=self._options,
            weights=from_hf_weights(self._model.state_dict(), self._config),
            source_symbols=symbols,
            target_symbols=symbols,
            subword_model=subwords_of(self._tokenizer, self._source).model,
            settings=settings,
            directions=[],
            hf_tokenizer=type(self._tokenizer).__name__,
        )

    def encode(self, text: str, language: str) -> list[int]:
        self._tokenizer.src_lang = self._languages[language]
        return self._tokenizer(text)["input_ids"]

    def logits(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self._model(input_ids=source, decoder_input_ids=target).logits

    def _find_languages(self) -> dict[str, str]:
        """Each language's code, and the name that the tokenizer takes for it."""
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "src_lang"):
            raise CheckpointError(
                f"{self._source} has a {type(tokenizer).__name__}, which knows no languages. Only "
                "the tokenizers of M2M-100, NLLB and mBART are read."
            )
        if hasattr(tokenizer, "lang_code_to_token"):  # M2M-100's
            return {code: code for code in tokenizer.lang_code_to_token}
        names = [*getattr(tokenizer, "lang_code_to_id", ()), *tokenizer.get_added_vocab()]
        matches = filter(None, map(_LANGUAGE_TOKEN.fullmatch, names))
        if languages := {next(filter(None, match.groups())): match[0] for match in matches}:
            return languages
        raise CheckpointError(f"The tokenizer of {self._source} has no language tokens.")

    def _token(self, language: str) -> int:
        rows, found = self._config["vocab_size"], self.encode("", language)
        tokens = [token for token in found if token != _EOS]
        if len(tokens) != 1 or not len(_SPECIALS) <= tokens[0] < rows:
            raise CheckpointError(
                f"The tokenizer of {self._source} marks {language} with the ids {found}, and the "
                f"model has {rows:,} rows. Save the model with its own tokenizer."
            )
        return tokens[0]

    def _symbols(self, languages: dict[int, str]) -> list[str]:
        by_row = dict(self._text_symbols()) | languages
        if [by_row.get(row) for row in range(len(_SPECIALS))] != _SPECIALS:
            raise CheckpointError(
                f"The vocabulary of {self._source} doesn't start with {', '.join(_SPECIALS)}, as "
                "fairseq's must."
            )
        return name_rows([by_row.get(row) for row in range(self._config["vocab_size"])])

    def _text_symbols(self) -> Iterator[tuple[int, str]]:
        tokenizer, rows = self._tokenizer, self._config["vocab_size"]
        names = set(getattr(tokenizer, "lang_code_to_token", self._languages).values())
        special = names | set(tokenizer.all_special_tokens)
        if added := sorted(tokenizer.get_added_vocab().keys() - special):
            logger.warning(
                "%d tokens, such as %r, were added to the tokenizer. They keep their rows, but "
                "text is split by its sentencepiece model alone.",
                *(len(added), added[0]),
            )
        for symbol, row in tokenizer.get_vocab().items():
            if row >= rows and symbol not in special:
                raise CheckpointError(
                    f"The tokenizer of {self._source} gives {symbol!r} the id {row:,}, and the "
                    f"model has {rows:,} rows. Save the model with its own tokenizer."
                )
            if symbol not in names:
                yield row, symbol
