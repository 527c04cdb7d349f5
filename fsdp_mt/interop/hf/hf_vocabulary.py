"""The tokenizer files of an export for transformers, and how languages are named to them."""

import json
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.interop.framing import BOS, EOS, PAD, SUBWORD_FILE, UNK, Framing
from fsdp_mt.interop.hf import hf_classes
from fsdp_mt.interop.hf.hf_classes import BARE, GENERAL, M2M, M2M_LISTS, MARIAN
from fsdp_mt.interop.hf.hf_tokenizer import Pieces, build_tokenizer
from fsdp_mt.interop.pretrained_model import name_rows
from fsdp_mt.interop.trained_model import TrainedModel

_MASK = "<mask>"


class HfVocabulary:
    """The model's vocabulary as one class of transformers holds it.

    Attributes:
        symbols: the export's, by id.
        ids: the export's id for each of the model's.
        renamed: what `src_lang` takes for a language, where that is not its code.
    """

    def __init__(self, model: TrainedModel, with_src_lang: bool) -> None:
        self._model = model
        self._pieces = Pieces(model.subwords) if model.subwords else None
        self._class = hf_classes.choose_class(model, self._pieces, with_src_lang)
        self._tokens, self.framing = dict(model.language_tokens), model.framing
        self.renamed: dict[str, str] = {}
        if self._class in BARE:
            # A code that is also a piece, like "bar", would get the piece's id.
            taken = self._tokens.keys() & model.source_symbols
            self.renamed = {code: f"__{code}__" for code in sorted(taken)}
            self._tokens = {code: self.renamed.get(code, code) for code in self._tokens}
            self._spell_framing("{}")
        elif self._class == M2M:
            self._tokens = {code: f"__{code}__" for code in self._tokens}
            self._spell_framing("__{}__")
        spelling = {model.language_tokens[code]: token for code, token in self._tokens.items()}
        self.symbols = [spelling.get(symbol, symbol) for symbol in model.source_symbols]
        self.ids = list(range(len(self.symbols)))
        if self._class == M2M and not hf_classes.m2m_list(model):
            self._move_languages()

    def _spell_framing(self, pattern: str) -> None:
        def spell(symbol: str) -> str:
            return symbol if symbol == EOS else pattern.format(symbol.strip("_[]"))

        self.framing = Framing(*(list(map(spell, part)) for part in self.framing))

    def _move_languages(self) -> None:
        """To their places in M2M-100's list, which is added after the old rows."""
        listed = [f"__{code}__" for code in M2M_LISTS["m2m100"]]
        places = {token: number for number, token in enumerate(listed, len(self.symbols))}
        self.ids = [places.get(symbol, number) for number, symbol in enumerate(self.symbols)]
        self.symbols = name_rows([*self.symbols, *listed])

    @property
    def spare_ids(self) -> list[int]:
        """Those that stand for none of the model's rows."""
        return sorted({*range(len(self.symbols))}.difference(self.ids))

    @property
    def tags(self) -> dict[str, int]:
        """The export's id of each corpus's tag."""
        return {name: self.ids[number] for name, number in self._model.tags.items()}

    @property
    def can_have_src_lang(self) -> bool:
        return bool(hf_classes.src_lang_class(self._model, self._pieces))

    @property
    def late_languages(self) -> list[str]:
        """Those that `src_lang` takes only once the tokenizer has been loaded."""
        is_strict = self._class == hf_classes.MBART_50
        return [x for x in self._tokens if is_strict and x not in hf_classes.MBART_50_CODES]

    def named(self, pair: Pair) -> Pair:
        return Pair(*(self.renamed.get(code, code) for code in pair))

    @property
    def has_src_lang(self) -> bool:
        return self._class not in (GENERAL, MARIAN)

    @property
    def takes_token_first(self) -> bool:
        """Whether the language's token is the first of the tokenizer's two texts."""
        return self._class == MARIAN

    @property
    def source_token(self) -> str | None:
        """The language token that a source has, with {source} or {target} in it."""
        return next(
            (each for each in self.framing.before + self.framing.after if each != EOS), None
        )

    def obstacles(self) -> Iterator[str]:
        if self._model.source_symbols != self._model.target_symbols:
            yield "Its source and target vocabularies differ, and M2M100 and mBART have one."
        if self._model.subwords and self._model.subwords.target_model:
            yield "Its sources and targets have different subword models, as only Marian's can."
        if self._pieces:
            yield from self._pieces.obstacles()
        if self._class == MARIAN and self.framing.after != [EOS]:
            yield (
                "Its dictionary lacks some of its subword model's pieces, and no tokenizer that "
                "allows for that ends a source with a language token."
            )

    def write(self, folder: Path) -> None:
        model, pair = self._model, self.named(self._model.pairs[0])
        config: dict[str, Any] = {
            "model_max_length": model.options["max_source_positions"],
            "clean_up_tokenization_spaces": False,
        }
        if model.subwords:
            (folder / SUBWORD_FILE).write_bytes(model.subwords.model)
        if self.has_src_lang and model.pairs[0].source not in self.late_languages:
            config["src_lang"] = pair.source
        if not self._implies_settings():  # what `fsdp-mt import` can't ask the class
            config["fsdp_mt"] = {
                "language_settings": model.task_state["language_settings"],
                "directions": [str(each) for each in model.pairs],
            }
        if self._class == M2M:
            self._write_m2m(folder, config)
            return

        tokens = list(self._tokens.values())
        if self._class == MARIAN:
            tokens += [each for each in self.symbols if each.startswith("madeupword")]
            _write_vocab(folder, self.symbols)
            for side in ("source", "target"):
                shutil.copyfile(folder / SUBWORD_FILE, folder / f"{side}.spm")
        else:
            tokenizer = build_tokenizer(self.symbols, self._pieces, tokens, self.framing.of(pair))
            tokenizer.save(str(folder / "tokenizer.json"))
        if self._class in BARE and _MASK not in self.symbols:
            config["mask_token"] = None
        if self._class in BARE and not all("_" in token for token in tokens):
            config["split_special_tokens"] = True  # or "ido" would be found in "window"
        config |= {
            "tokenizer_class": self._class,
            "model_input_names": ["input_ids", "attention_mask"],
            "additional_special_tokens": tokens,
            **{"bos_token": BOS, "pad_token": PAD, "eos_token": EOS, "unk_token": UNK},
        }
        write_json(folder / "tokenizer_config.json", config)

    def _implies_settings(self) -> bool:
        """Whether the class is the model's own, and is used as its published models use it."""
        model, start = self._model, self._model.framing.start
        is_own = self.has_src_lang and self._class == hf_classes.imported_class(model)
        is_whole = self._class != M2M or len(self._tokens) == len(self._m2m_codes()[1])
        return is_own and is_whole and start[-1] != EOS

    def _m2m_codes(self) -> tuple[str, list[str]]:
        name = hf_classes.m2m_list(self._model) or "m2m100"
        return name, M2M_LISTS[name]

    def _write_m2m(self, folder: Path, config: dict[str, Any]) -> None:
        name, codes = self._m2m_codes()
        tokens = [f"__{code}__" for code in codes]
        _write_vocab(folder, self.symbols[: self.symbols.index(tokens[0])])
        rows, pieces = str(folder / "vocab.json"), str(folder / SUBWORD_FILE)
        tokenizer = transformers.M2M100Tokenizer(
            rows, pieces, language_codes=name, additional_special_tokens=tokens, **config
        )
        tokenizer.save_pretrained(folder)

    def encode(self, tokenizer: Any, text: str, pair: Pair) -> list[int]:
        """As the README does it."""
        if self.has_src_lang:
            tokenizer.src_lang = self.named(pair).source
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
    write_json(folder / "vocab.json", {symbol: number for number, symbol in enumerate(symbols)})


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")
