"""The languages of a tokenizer of transformers, and where it puts their tokens."""

import re
from typing import Any

from fsdp_mt.errors import CheckpointError
from fsdp_mt.interop.framing import EOS, SPECIALS

_EOS_ID = SPECIALS.index(EOS)
_SPECIAL_NAME = re.compile(r"__(\w+)__|(?!madeupword)(\w+)")
_USUAL_NAME = re.compile(r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")  # de_DE or deu_Latn


class HfLanguages:
    """Watches one that has a `src_lang`, so as not to restate its rules.

    Attributes:
        settings: the language settings of a checkpoint.
        directions: those that were trained, or none if that is unknown.
        spellings: the tokenizer's of the language tokens.
        symbols: ours of them, by id.
    """

    def __init__(self, tokenizer: Any, config: dict[str, Any], source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        stored = tokenizer.init_kwargs.get("fsdp_mt", {})  # by an export, if this can't show it
        own = stored.get("language_settings", {})
        self.directions: list[str] = stored.get("directions", [])
        self._names = self._find_names()
        self.spellings = set(getattr(tokenizer, "lang_code_to_token", self._names).values())
        ids = {code: self._token(code, config["vocab_size"]) for code in self._names}
        is_mbart = own["lang_tok_style"] == "mbart" if own else config["model_type"] == "mbart"
        spelling = "[{}]" if is_mbart else "__{}__"
        self.symbols = {number: spelling.format(code) for code, number in ids.items()}
        is_last = self.encode("", next(iter(ids)))[-1] != _EOS_ID
        if is_last and not (is_mbart or own):
            raise CheckpointError(
                f"{source} puts the language's token after the text, which NLLB was not trained "
                "with. Set legacy_behaviour to false in its tokenizer_config.json."
            )
        self.settings: dict[str, Any] = own or {
            "langs": sorted(ids, key=ids.__getitem__),
            "encoder_langtok": "src",
            "decoder_langtok": True,
            "lang_tok_style": "mbart" if is_mbart else "multilingual",
            "lang_tok_replacing_bos_eos": is_last,
            "keep_source_eos": is_last,
        }

    def encode(self, text: str, language: str) -> list[int]:
        self._tokenizer.src_lang = self._names[language]
        return self._tokenizer(text)["input_ids"]

    def _find_names(self) -> dict[str, str]:
        """Each language's code, and what `src_lang` takes for it."""
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "src_lang"):
            raise CheckpointError(
                f"{self._source} has a {type(tokenizer).__name__}, which knows no languages. Only "
                "the tokenizers of M2M-100, NLLB, mBART and `fsdp-mt export` are read."
            )
        if hasattr(tokenizer, "lang_code_to_token"):  # M2M-100's
            return {code: code for code in tokenizer.lang_code_to_token}
        special = [*getattr(tokenizer, "lang_code_to_id", ()), *tokenizer.all_special_tokens]
        matches = [
            *map(_SPECIAL_NAME.fullmatch, special),
            *map(_USUAL_NAME.fullmatch, tokenizer.get_added_vocab()),
        ]
        if names := {match[match.lastindex or 0]: match[0] for match in matches if match}:
            return names
        raise CheckpointError(f"The tokenizer of {self._source} has no language tokens.")

    def _token(self, language: str, rows: int) -> int:
        found = self.encode("", language)
        tokens = [token for token in found if token != _EOS_ID]
        if len(tokens) != 1 or not len(SPECIALS) <= tokens[0] < rows:
            raise CheckpointError(
                f"The tokenizer of {self._source} marks {language} with the ids {found}, and the "
                f"model has {rows:,} rows. Save the model with its own tokenizer."
            )
        return tokens[0]


class ExportedLanguages:
    """The same for a general tokenizer from `fsdp-mt export`, whose config has the settings."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, stored = tokenizer, tokenizer.init_kwargs["fsdp_mt"]
        self.settings: dict[str, Any] = stored["language_settings"]
        self.directions: list[str] = stored["directions"]
        self.spellings: set[str] = set()
        self.symbols: dict[int, str] = {}  # they are spelt as ours

    def encode(self, text: str, language: str) -> list[int]:
        """Of the text alone, as it is the caller who adds a language's token."""
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]
