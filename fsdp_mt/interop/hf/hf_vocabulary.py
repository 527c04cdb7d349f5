"""The tokenizer files of an export for transformers, and how languages are named to them.

The classes of transformers that have a `src_lang` fix either the languages or how text is split.
So only a model that was imported with one of them can go back to it.
"""

import json
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.interop.hf.hf_tokenizer import Pieces, build_tokenizer
from fsdp_mt.interop.trained_model import BOS, EOS, PAD, SUBWORD_FILE, UNK, Framing, TrainedModel

_GENERAL = "PreTrainedTokenizerFast"
_M2M = "M2M100Tokenizer"
# The general class splits only into pieces that have ids, and BPE reaches a piece only through its
# parts. So a dictionary that lacks pieces takes this class, which runs sentencepiece itself.
_MARIAN = "MarianTokenizer"
# The classes that spell a language as its bare code, each with the kind of its pieces.
_BARE = {"NllbTokenizer": "bpe", "MBartTokenizer": "unigram", "MBart50Tokenizer": "unigram"}
_MASK = "<mask>"


class HfVocabulary:
    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._pieces = Pieces(model.subwords) if model.subwords else None
        self._class = self._choose_class()
        self._tokens, self.framing = dict(model.language_tokens), model.framing
        if self._class in _BARE:
            self._tokens = {code: code for code in self._tokens}
            self.framing = Framing(*([each.strip("_[]") for each in part] for part in self.framing))
        spelling = {model.language_tokens[code]: token for code, token in self._tokens.items()}
        self.symbols = [spelling.get(symbol, symbol) for symbol in model.source_symbols]

    @property
    def has_src_lang(self) -> bool:
        return self._class not in (_GENERAL, _MARIAN)

    @property
    def takes_token_first(self) -> bool:
        """Whether the language's token is the first of the tokenizer's two texts."""
        return self._class == _MARIAN

    @property
    def source_token(self) -> str | None:
        """The language token that a source has, with {source} or {target} in it."""
        return next(
            (each for each in self.framing.before + self.framing.after if each != EOS), None
        )

    def obstacles(self) -> Iterator[str]:
        if self._model.source_symbols != self._model.target_symbols:
            yield "Its source and target vocabularies differ, and M2M100 and mBART have one."
        if self._pieces:
            yield from self._pieces.obstacles()
        if self._class == _MARIAN and self.framing.after != [EOS]:
            yield (
                "Its dictionary lacks some of its subword model's pieces, and no tokenizer that "
                "allows for that ends a source with a language token."
            )

    def _choose_class(self) -> str:
        model, pieces = self._model, self._pieces
        name = (model.task_state.get("hf_tokenizer") or "").removesuffix("Fast")
        framing = [[each.strip("_[]") for each in part] for part in model.framing[:2]]
        is_last = name == "MBartTokenizer"
        is_usual = framing == ([[], [EOS, "{source}"]] if is_last else [["{source}"], [EOS]])
        if not pieces:
            return _GENERAL
        if name == _M2M and is_usual and self._m2m_languages():
            return name
        if not pieces.are_among(model.source_symbols):
            return _MARIAN
        is_whole = is_usual and not pieces.bytes and _MASK in model.source_symbols
        return name if is_whole and _BARE.get(name) == pieces.kind else _GENERAL

    def _m2m_languages(self) -> str | None:
        """The name of the fixed list whose tokens end the vocabulary, but for unused rows."""
        tokens = list(self._model.language_tokens.values())
        used = [each for each in self._model.source_symbols if not each.startswith("madeupword")]
        for name, codes in FAIRSEQ_LANGUAGE_CODES.items():
            if tokens == used[-len(codes) :] == [f"__{code}__" for code in codes]:
                return name
        return None

    def write(self, folder: Path) -> None:
        model, pair = self._model, self._model.pairs[0]
        config: dict[str, Any] = {
            "model_max_length": model.options["max_source_positions"],
            "clean_up_tokenization_spaces": False,
        }
        if model.subwords:
            (folder / SUBWORD_FILE).write_bytes(model.subwords.model)
        if self.has_src_lang:
            config["src_lang"] = pair.source
        if self._class == _M2M:
            self._write_m2m(folder, config)
            return

        tokens = list(self._tokens.values())
        if self._class == _MARIAN:
            tokens += [each for each in self.symbols if each.startswith("madeupword")]
            _write_vocab(folder, self.symbols)
            for side in ("source", "target"):
                shutil.copyfile(folder / SUBWORD_FILE, folder / f"{side}.spm")
        else:
            tokenizer = build_tokenizer(self.symbols, self._pieces, tokens, self.framing.of(pair))
            tokenizer.save(str(folder / "tokenizer.json"))
        config |= {
            "tokenizer_class": self._class,
            "model_input_names": ["input_ids", "attention_mask"],
            "additional_special_tokens": tokens,
            **{"bos_token": BOS, "pad_token": PAD, "eos_token": EOS, "unk_token": UNK},
        }
        if not self.has_src_lang:  # what `fsdp-mt import` can't ask this class
            settings = model.task_state["language_settings"]
            config["fsdp_mt"] = {
                "language_settings": settings,
                "directions": [str(each) for each in model.pairs],
            }
        _write_json(folder / "tokenizer_config.json", config)

    def _write_m2m(self, folder: Path, config: dict[str, Any]) -> None:
        tokens = list(self._tokens.values())
        _write_vocab(folder, self.symbols[: self.symbols.index(tokens[0])])
        rows, pieces = str(folder / "vocab.json"), str(folder / SUBWORD_FILE)
        tokenizer = transformers.M2M100Tokenizer(
            rows, pieces, language_codes=self._m2m_languages(), **config
        )
        tokenizer.save_pretrained(folder)

    def encode(self, tokenizer: Any, text: str, pair: Pair) -> list[int]:
        """As the README does it."""
        if self.has_src_lang:
            tokenizer.src_lang = pair.source
        elif self.source_token:
            token = self.source_token.format(**pair._asdict())
            texts = (token, text) if self.takes_token_first else (text, token)
            return tokenizer(*texts)["input_ids"]
        return tokenizer(text)["input_ids"]

    def are_alike(self, *splits: Sequence[int]) -> bool:
        """Equal, or equally likely: the two libraries round the sums of scores differently."""
        first, second = ([self.symbols[number] for number in split] for split in splits)
        if not self._pieces or self._pieces.kind != "unigram" or "".join(first) != "".join(second):
            return first == second
        scores = self._pieces.scores
        totals = (sum(scores.get(piece, 0) for piece in split) for split in (first, second))
        return math.isclose(*totals, abs_tol=1e-3)


def _write_vocab(folder: Path, symbols: Sequence[str]) -> None:
    _write_json(folder / "vocab.json", {symbol: number for number, symbol in enumerate(symbols)})


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")
